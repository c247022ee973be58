import pytest
import torch

SCRIPT = """
    import torch
    from torch.nn.attention import varlen

    # Only the GPU kernels are stood in for.
    varlen._varlen_attn.register_kernel("cpu")(lambda q, *_, **__: (q.clone(), torch.zeros(2, 8), torch.zeros(2)))
    varlen._varlen_attn_backward.register_kernel("cpu")(lambda g, *_, **__: (g.clone(), g.clone(), g.clone()))

    class Packed(torch.nn.Linear):
        def forward(self, x, offsets):
            x = super().forward(x).view(8, 2, 32)
            return varlen._varlen_attn(x, x, x, offsets, offsets, 8, 8)[0]

    model = Packed(64, 64)
    optimizer = torch.optim.SGD(model.parameters())
    for offsets in torch.tensor([[0, 3, 8], [0, 5, 8], [0, 1, 8]] * 4, dtype=torch.int32):
        model(torch.randn(8, 64), offsets).sum().backward()
        optimizer.step()
"""


@pytest.mark.skipif(torch.__version__ < "2.10", reason="needs varlen_attn")
def test_documents_that_are_given_by_offsets_are_counted_each_by_itself(run_script, receiver):
    run_script(SCRIPT, **receiver.variables)
    assert receiver.telemetry.value("training.flops") == 12 * 4 * 8 * 64 * 64 + 4 * 12 * 64 * (34 + 34 + 50)
