"""Expected values are counted by hand: two FLOPs for each multiply-add."""

import os
import random
import sys
import time

import pytest
import torch
from support.training import COMPILED_LAYERS_ARE_COUNTED, learn
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from otel_train._internal.adapters.torch.flops import audit, supervisor, watch
from otel_train._internal.adapters.torch.optim import backward
from otel_train._internal.hardware import peaks
from otel_train._internal.util import own_time


class Around(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers, self.bias = function, nn.ModuleList(layers), nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return self.function(x, *self.layers) + self.bias


class OwnKernel(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x @ x.t()

    @staticmethod
    def backward(context, gradient):
        return gradient.new_zeros(4, 8)


def linear():
    return nn.Linear(8, 8, bias=False)


def checkpointed(reentrant):
    return Around(lambda x, layer: checkpoint(lambda y: layer(y).tanh(), x, use_reentrant=reentrant), linear())


def twice_checkpointed(x, layer):
    return checkpoint(lambda y: checkpoint(layer, y, use_reentrant=True).tanh(), x, use_reentrant=True)


def lora():
    layers = linear().requires_grad_(False), nn.Linear(8, 2, bias=False), nn.Linear(2, 8, bias=False)
    return Around(lambda x, frozen, down, up: frozen(x) + up(down(x)), *layers)


def compiled(model):
    if not COMPILED_LAYERS_ARE_COUNTED:
        pytest.skip("this release of PyTorch leaves layers whole in its graphs")
    return torch.compile(model, backend="aot_eager")


def attention_layer():
    return nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)


def attention_layer_flops(rows, length):
    return 3 * 2 * rows * length * (4 * 8 * 8 + 2 * 8 * 16 + 2 * length * 8)


def train(model, inputs, loss=torch.sum):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    for x in inputs:
        learn(optimizer, loss(model(x)))


@pytest.mark.parametrize(
    ("model", "shape", "flops"),
    [
        pytest.param(linear, (4, 8), 1536, id="linear"),
        pytest.param(lambda: Around(lambda x, f: f(x), linear().requires_grad_(False)), (4, 8), 1024, id="frozen"),
        pytest.param(lora, (4, 8), 1024 + 2 * 3 * 2 * 4 * 16, id="lora"),
        pytest.param(lambda: checkpointed(False), (4, 8), 1536, id="recomputed"),
        pytest.param(lambda: checkpointed(True), (4, 8), 1536, id="reentrant"),
        pytest.param(lambda: Around(twice_checkpointed, linear().requires_grad_(False)), (4, 8), 1024, id="nested"),
        pytest.param(
            lambda: Around(lambda x, f: torch.einsum("ij,kj->ik", x, f.weight), linear()), (4, 8), 1536, id="einsum"
        ),
        pytest.param(
            lambda: Around(lambda x: functional.scaled_dot_product_attention(x, x, x)),
            (1, 2, 8, 4),
            6144,
            id="attention",
        ),
        pytest.param(lambda: nn.Conv2d(4, 6, 3, groups=2), (2, 4, 5, 5), 3 * 2 * (2 * 6 * 9) * (2 * 9), id="conv"),
        pytest.param(lambda: nn.ConvTranspose1d(4, 6, 3, 2), (2, 4, 5), 3 * 2 * (2 * 4 * 5) * (6 * 3), id="transposed"),
        pytest.param(
            lambda: Around(lambda x, f: f(x)[0], nn.LSTM(8, 4)), (5, 3, 8), 3 * 2 * 15 * 16 * (8 + 4), id="lstm"
        ),
        pytest.param(attention_layer, (3, 5, 8), attention_layer_flops(3, 5), id="transformer"),
    ],
)
@pytest.mark.parametrize("prepare", [lambda model: model, compiled], ids=["eager", "compiled"])
def test_flops_match_the_hand_count(finish, request, prepare, model, shape, flops):
    if request.node.callspec.id == "compiled-lstm":
        pytest.skip("Dynamo does not compile recurrent layers")
    train(prepare(model()), [torch.randn(shape, requires_grad=True)] * 5)
    seen = finish()
    assert (seen.value("training.flops"), seen.info["training.source.flops"]) == (5 * flops, "counted")


def test_flops_follow_changing_shapes_and_frozen_weights(finish):
    model = nn.Sequential(linear().requires_grad_(False), linear())
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    for passes in (3, 5):  # two forward; then one backward, or three
        for rows in (1, 2, 2, 2, 5):
            learn(optimizer, model(torch.randn(rows, 8)).sum())
        model.requires_grad_(passes == 3)
    assert finish().value("training.flops") == 12 * 128 * (3 + 5)


@pytest.mark.parametrize(
    ("model", "loss"),
    [
        pytest.param(
            lambda: compiled(Around(lambda x, f: OwnKernel.apply(f(x)), linear())), torch.sum, id="compiled function"
        ),
        pytest.param(
            lambda: Around(lambda x: checkpoint(OwnKernel.apply, x, use_reentrant=True)), torch.sum, id="in checkpoint"
        ),
        pytest.param(lambda: Around(lambda x, f: OwnKernel.apply(f(x)), linear()), torch.sum, id="autograd function"),
        pytest.param(lambda: Around(lambda x, f: f(x, x), nn.Bilinear(8, 8, 2)), torch.sum, id="unknown operator"),
        pytest.param(linear, lambda y: (y @ y.t()).sum(), id="work outside the model"),
        pytest.param(lambda: Around(lambda x, f: torch.vmap(f)(x), linear()), torch.sum, id="vmap"),
        pytest.param(lambda: Around(lambda x, f: f(f(x).detach()), linear()), torch.sum, id="detached branch"),
    ],
)
def test_flops_that_cannot_be_counted_are_absent_and_the_summary_says_why(finish, capsys, monkeypatch, model, loss):
    monkeypatch.setenv("OTEL_TRAIN_PEAK_FLOPS", "1T")
    train(model(), [torch.randn(4, 8, requires_grad=True)] * 8, loss)
    seen = finish()
    assert [seen.value(f"training.{name}") for name in ("flops", "flop.throughput", "mfu")] == [None] * 3
    assert "FLOPs and MFU: set OTEL_TRAIN_FLOPS_PER_STEP (" in capsys.readouterr().err


def test_a_small_branch_that_the_loss_leaves_out_does_not_cost_the_count(finish):
    train(Around(lambda x, f, pooler: (pooler(x[:1]), f(x))[1], linear(), linear()), [torch.randn(400, 8)] * 8)
    assert finish().value("training.flops") == pytest.approx(8 * 128 * (2 * 400 + 1), rel=0.005)


def rows_above_zero(shifts):
    model = Around(lambda x, layer: layer(x[x[:, 0] > 0]), linear())
    train(model, [torch.arange(4.0)[:, None].expand(4, 8) - shift for shift in shifts])


def test_work_that_depends_on_the_data_is_counted_in_every_call(finish):
    rows_above_zero([0, 0, 1, 2] * 5)
    assert finish().value("training.flops") == 5 * (3 + 3 + 2 + 1) * 2 * 128


def test_once_counting_would_cost_too_much_the_total_is_absent(finish, monkeypatch, capsys):
    answers = iter([True] * 12)
    monkeypatch.setattr(supervisor.Supervisor, "can_afford", lambda *_, **__: next(answers, False))
    rows_above_zero([0, 1, 2] * 10)
    seen = finish()
    assert (seen.value("training.steps"), seen.value("training.flops")) == (30, None)
    assert "total FLOPs: set OTEL_TRAIN_FLOPS_PER_STEP (the work depends on the data" in capsys.readouterr().err


@pytest.mark.parametrize("prepare", [lambda model: model, compiled], ids=["eager", "compiled"])
def test_many_shapes_are_right_though_few_are_counted(finish, monkeypatch, prepare):
    counted, start = [], watch.OperatorWatch.start
    monkeypatch.setattr(watch.OperatorWatch, "start", lambda self: (counted.append(1), start(self)))
    chance = random.Random(0)
    shapes = [(chance.choice([2, 3, 3, 3]), chance.randint(2, 200)) for _ in range(150)]
    train(prepare(attention_layer()), [torch.randn(*shape, 8, requires_grad=True) for shape in shapes])
    assert finish().value("training.flops") == sum(attention_layer_flops(*shape) for shape in shapes)
    assert len(counted) < 45


def test_shapes_whose_cost_is_no_polynomial_are_all_counted(finish):
    lengths = [5, 90, *range(6, 60)]
    train(nn.Conv1d(1, 1, 3, stride=4), [torch.randn(1, 1, length) for length in lengths])
    assert finish().value("training.flops") == sum(2 * 2 * 3 * ((length - 3) // 4 + 1) for length in lengths)


def mask_of(*lengths):
    document = torch.repeat_interleave(torch.tensor(lengths))
    return (document[:, None] == document).tril()


@pytest.mark.parametrize(
    ("masks", "pairs"),
    [
        pytest.param([mask_of(3, 5)], 9 + 25, id="packed"),
        pytest.param([mask_of(3, 5) | mask_of(3, 5).t()], 9 + 25, id="packed, both ways"),
        pytest.param([torch.zeros(8, 8).masked_fill(~mask_of(3, 5), -torch.inf)], 9 + 25, id="additive"),
        pytest.param([mask_of(8), mask_of(3, 5), mask_of(5, 3), mask_of(1, 7)], 64 + 34 + 34 + 50, id="changing"),
        pytest.param([mask_of(8)], 64, id="causal"),
        pytest.param([mask_of(8).triu(-2)], 64, id="sliding window"),
        pytest.param([mask_of(8) & (torch.arange(8) < 5)], 64, id="padded on the right"),
        pytest.param([(mask_of(8) & (torch.arange(8) > 2)) | (torch.arange(8) <= 2)[:, None]], 64, id="on the left"),
    ],
)
def test_attention_is_in_full_within_each_document_of_a_packed_row(finish, masks, pairs):
    class Model(nn.Embedding):
        def forward(self, ids, visible):
            x = super().forward(ids).view(1, 8, 2, 4).transpose(1, 2)
            return functional.scaled_dot_product_attention(x, x, x, attn_mask=visible)

    model = Model(9, 8)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    for mask in masks * 6:
        learn(optimizer, model(torch.arange(8)[None], mask).sum())
    seen = finish()
    assert (seen.value("training.flops"), seen.value("training.tokens")) == (6 * 12 * 8 * pairs, 6 * 8 * len(masks))


@pytest.mark.parametrize("experts", ["eager", "grouped_mm"])
def test_a_mixture_of_experts_counts_only_those_in_use(finish, experts):
    import transformers

    if experts != "eager" and transformers.__version__ < "5":
        pytest.skip("this release of Transformers has one implementation")
    sizes = {"vocab_size": 100, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 8, "num_experts_per_tok": 2}
    model = transformers.MixtralForCausalLM(
        transformers.MixtralConfig(**sizes, **heads, experts_implementation=experts)
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    for ids in torch.randint(100, (12, 1, 8)):
        learn(optimizer, model(input_ids=ids, labels=ids).loss)
    assert finish().value("training.flops") / 12 == pytest.approx(506_880, abs=64)  # the rotary angles are a product


@pytest.mark.parametrize("prepare", [lambda function: function, compiled], ids=["eager", "compiled"])
def test_the_scripts_own_dispatch_mode_meets_no_operator_of_ours(finish, instrumented, prepare):
    class Record(TorchDispatchMode):
        ignore_compile_internals = classmethod(lambda _: True)

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            met.append(operator)
            return operator(*args, **(kwargs or {}))

    check_in = prepare(lambda x, mask: functional.scaled_dot_product_attention(x, x, x, mask) @ x.mT)

    def recorded(x):
        with Record():
            return check_in(x, mask)

    mask, batches = mask_of(3, 5), [torch.randn(1, 2, 8, 4, requires_grad=True)] * 3
    met = []
    train(Around(recorded), batches)
    assert finish().value("training.flops")
    instrumented.uninstrument()
    torch.compiler.reset()
    with_us, met = met, []
    train(Around(recorded), batches)
    assert with_us == met


def test_a_stray_call_costs_only_its_own_step(finish):
    model = linear()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    model(torch.randn(4, 8))
    for _ in range(12):
        learn(optimizer, model(torch.randn(4, 8)).sum())
    seen = finish()
    assert seen.value("training.flops") is None
    assert seen.value("training.flop.throughput") == pytest.approx(seen.value("training.step.throughput") * 1024)


def test_a_call_before_there_is_an_optimizer_adds_nothing(run_script, receiver):
    script = """
        import torch
        model = torch.nn.Linear(8, 8)
        model(torch.randn(1, 8))
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(5):
            model(torch.randn(4, 8)).sum().backward()
            optimizer.step()
    """
    run_script(script, **receiver.variables)
    assert receiver.telemetry.value("training.flops") == 5 * 1024


def test_compiled_parts_with_no_matrix_work_change_nothing(finish):
    activation = compiled(lambda y: y.tanh())
    model = Around(lambda x, layer: activation(layer(x)), linear())
    train(model, [torch.randn(4, 8)] * 8, loss=compiled(lambda y: y.square().sum()))
    assert finish().value("training.flops") == 8 * 1024


def test_parameters_are_counted_once_and_the_trainable_ones_too(finish):
    model = lora()
    model.tied = model.layers[1]
    train(model, [torch.randn(4, 8)])
    info = finish().info
    assert (info["training.parameters"], info["training.trainable_parameters"]) == (64 + 32 + 1, 32 + 1)


def test_every_run_has_its_count_checked_even_with_the_same_optimizer(finish):
    model = linear()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    for steps in (5, 1, 5):
        for _ in range(steps):
            outputs = model(torch.randn(4, 8))
            learn(optimizer, (outputs @ outputs.t()).sum())
        seen = finish()
    assert [run.value("training.flops") for run in seen.runs()] == [None] * 3


@pytest.mark.parametrize("prepare", [lambda model: model, compiled], ids=["eager", "compiled"])
@pytest.mark.parametrize(("autocast", "peak"), [(False, 1e12), (True, 8e12)])
def test_fp32_weights_under_autocast_are_measured_against_the_lower_types_peak(
    finish, monkeypatch, prepare, autocast, peak
):
    monkeypatch.setattr(peaks, "_table", lambda: {"cpu": {"fp32": "1", "bf16": "8"}})
    model = prepare(nn.Sequential(linear(), linear()))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    for _ in range(8):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = model(torch.randn(4, 8)).sum()
        learn(optimizer, loss)
    seen = finish()
    assert seen.value("training.mfu") == pytest.approx(seen.value("training.step.throughput") * 2560 / peak)


def replaced(layer):
    layer.weight = nn.Parameter(layer.weight.detach())


@pytest.mark.parametrize(
    "unfreeze",
    [lambda layer: setattr(layer.weight, "requires_grad", True), lambda layer: layer.weight.requires_grad_(), replaced],
    ids=["attribute", "method", "replaced"],
)
def test_one_layer_that_is_unfrozen_between_two_checks_counts_from_that_step(finish, unfreeze):
    model = nn.Sequential(linear(), linear(), linear())
    optimizer = torch.optim.SGD(model[2].parameters(), lr=1e-3)
    model[:2].requires_grad_(False)
    for step in range(30):
        if step == 20:
            unfreeze(model[1])
        learn(optimizer, model(torch.randn(1, 8)).sum())
    assert finish().value("training.flops") == 128 * (20 * 4 + 10 * 6)


def test_the_check_of_a_graph_counts_once_in_the_packages_own_time(finish, monkeypatch):
    check, pause, model = audit.Audit.check, 1000.0, linear()
    optimizer, checks = torch.optim.SGD(model.parameters(), lr=1e-3), []
    learn(optimizer, model(torch.randn(1, 8)).sum())
    loss = model(torch.randn(1, 8)).sum()
    for module in supervisor, backward:  # their clock is that far behind until the check
        monkeypatch.setattr(module, "perf_counter", lambda: time.perf_counter() - pause * (not checks))
    monkeypatch.setattr(audit.Audit, "check", lambda *given: checks.append(1) or check(*given))
    monkeypatch.setattr(own_time.spent, "seconds", 0.0)
    loss.backward()
    assert round(own_time.spent.seconds / pause) == len(checks) == 1
    finish()


def test_a_settled_call_runs_none_of_our_python_for_its_layers_or_parameters(finish):
    def our_lines(layers):
        model = nn.Sequential(*(linear().requires_grad_(False) for _ in range(layers)), linear())
        optimizer, lines = torch.optim.SGD(model.parameters(), lr=1e-3), []
        for _ in range(22):
            learn(optimizer, model(torch.randn(1, 8)).sum())

        def count(frame, *_):
            if os.path.join("_internal", "adapters") in frame.f_code.co_filename:
                lines.append(frame.f_lineno)
            return count

        sys.settrace(count)
        try:
            model(torch.randn(1, 8))
        finally:
            sys.settrace(None)
        finish()
        return len(lines)

    assert 0 < our_lines(200) < our_lines(1) + 100
