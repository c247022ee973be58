"""The wait for other ranks against the script's own timing, on two real gloo ranks."""

import pytest
from support.launchers import LOOPBACK, NO_EXPORT, forking_torchrun
from support.reports import report_in

SCRIPT = """
    import json, sys, time, torch
    from torch import distributed, nn
    from torch.utils.checkpoint import checkpoint
    distributed.init_process_group("gloo")
    rank = distributed.get_rank()

    class Model(nn.Linear):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=True) if sys.argv[1] == "nested" else super().forward(x)

    model = Model(2, 1) if sys.argv[1] == "by hand" else nn.parallel.DistributedDataParallel(Model(2, 1))
    optimizer = torch.optim.SGD(model.parameters())
    blocked = []
    for number in range(12):
        loss = model(torch.ones(4, 2, requires_grad=True)).sum()
        time.sleep(0.2 * rank)
        began = time.perf_counter()
        loss.backward()
        if sys.argv[1] == "by hand":
            distributed.all_reduce(model.weight.grad)
        blocked.append(time.perf_counter() - began)
        optimizer.step()
    if rank == 0:
        print(json.dumps(blocked))
    distributed.destroy_process_group()
"""


@pytest.mark.parametrize("way", ["ddp", "nested", "by hand"])
def test_each_steps_wait_is_the_time_that_the_script_was_blocked(run_script, receiver, way):
    blocked = run_script(SCRIPT, way, launcher=forking_torchrun(2), **LOOPBACK, **receiver.variables).said
    waiting = receiver.telemetry.where("training.rank", 0)
    steps = sorted(waiting.spans("training.step"), key=lambda span: span["training.step.number"])
    waits = [span["training.step.peer_wait"] for span in steps]
    # The script's figure has the gradients' computation too, and the first two steps hold DDP's set-up.
    assert all(wait <= whole for wait, whole in zip(waits[2:], blocked[2:], strict=True))
    assert sum(waits[2:]) > 0.8 * sum(blocked[2:]) > 1
    assert sum(waits) <= waiting.value("training.peer_wait.time") + 1e-6 < waiting.value("training.run.elapsed_time")


BY_KIND = """
    import json, time, torch
    from torch import distributed, nn
    distributed.init_process_group("gloo")
    rank, pair = distributed.get_rank(), distributed.new_group([0, 1])
    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 1))
    optimizer, value = torch.optim.SGD(model.parameters()), torch.ones(1)
    gathered = [value.clone(), value.clone()]
    for _ in range(3):
        model(torch.ones(4, 2)).sum().backward()
        optimizer.step()
        if rank < 2:
            time.sleep(0.3 * rank)
            distributed.all_gather(gathered, value, group=pair)
        distributed.broadcast(value, 0, async_op=True).wait()
    distributed.destroy_process_group()
"""


def test_waits_are_given_by_collective_and_by_group(run_script, tmp_path):
    run_script(BY_KIND, launcher=forking_torchrun(3), **LOOPBACK, **NO_EXPORT)
    waits = {
        (each["collective"], each["group"]): each["seconds"]
        for each in report_in(tmp_path / ".otel-train")["peer_waits"]
    }
    assert waits["all_gather", "ranks 0, 1"] > 0.8 * 3 * 0.3 / 2
    assert waits["broadcast", None] > 0.8 * 3 * 0.3 / 3
    assert ("all_reduce", "all ranks") in waits
