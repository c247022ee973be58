"""Compiled code must be the same graphs, compiled and run as often, with the hooks and without."""

import pytest
import torch
from support.training import COMPILED_LAYERS_ARE_COUNTED, learn, model_and_optimizer, regression
from torch import nn

import otel_train

pytestmark = pytest.mark.filterwarnings("error:Dynamo", "error:Using `torch.compile")


class Backend:
    def __init__(self):
        self.graphs, self.calls = [], 0

    def __call__(self, graph, _):
        self.graphs.append(len(graph.graph.nodes))

        def run(*args):
            self.calls += 1
            return graph(*args)

        return run


class Breaking(nn.Linear):
    def forward(self, x):
        y = super().forward(x).relu()
        torch._dynamo.graph_break()
        return y * 2


def whole_model(compile, model, optimizer):
    compiled = compile(model, fullgraph=True)
    return lambda x: learn(optimizer, compiled(x).mean())


def in_place(compile, model, optimizer):
    model.append(Breaking(1, 1))
    model.compile(backend=compile.backend)
    return lambda x: learn(optimizer, model(x).mean())


def some_layers(compile, model, optimizer):
    model[0] = compile(nn.Sequential(model[0], *(Breaking(8, 8) for _ in range(10))))
    return lambda x: learn(optimizer, model(x).mean())


def during_the_first_call(compile, model, optimizer):
    made = []

    def activation(x):
        made[:] = made or [compile(lambda y: y.tanh() * 2)]
        return made[0](x)

    model[1].forward = activation
    return lambda x: learn(optimizer, model(x).mean())


def loss_function(compile, model, optimizer):
    compiled = compile(lambda x: model(x).mean(), fullgraph=True)
    return lambda x: learn(optimizer, compiled(x))


def whole_step(compile, model, optimizer):
    @compile
    def train(x):
        loss = model(x).mean()
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss

    return lambda x: train(x).item()


def scaled_step(compile, model, optimizer):
    scaler = torch.amp.GradScaler("cpu")

    @compile
    def train(x):
        loss = model(x).mean()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss

    return lambda x: train(x).item()


def train(style):
    torch.manual_seed(0)
    torch.compiler.reset()
    backend = Backend()

    def compile(target, **options):
        return torch.compile(target, backend=backend, **options)

    compile.backend = backend
    one_step = style(compile, *model_and_optimizer(torch.optim.Adam))
    return [one_step(x) for x, _ in regression(48)], backend.graphs, backend.calls


@pytest.mark.parametrize(
    "style", [whole_model, in_place, some_layers, during_the_first_call, loss_function, whole_step, scaled_step]
)
def test_compiled_training_is_seen_and_stays_compiled(finish, instrumented, style):
    losses, graphs, calls = train(style)
    seen = finish()
    instrumented.uninstrument()
    assert (losses, graphs, calls) == train(style)
    assert calls >= 12
    assert seen.step_values("training.loss") == losses
    assert (seen.value("training.samples"), len(seen.spans("training.epoch"))) == (48, 1)
    more = {in_place: 3 * 2 * 4, some_layers: 10 * 3 * 2 * 4 * 64}.get(style, 0)
    right = 12 * (2 * 2 * 4 * 64 + 3 * 2 * 4 * 8 + more)
    assert seen.value("training.flops") in ([right] if COMPILED_LAYERS_ARE_COUNTED else [right, None])
    assert not seen.spans("training.evaluation")


@pytest.mark.skipif(torch.__version__ < "2.5", reason="PyTorch 2.4 cannot compile inside a checkpoint")
def test_a_model_compiled_by_inductor_gives_the_same_bits_and_its_flops(run_script, receiver, program):
    program("g++")
    script = """
        import json, torch
        from torch.utils.checkpoint import checkpoint
        torch.manual_seed(0)
        class Model(torch.nn.Sequential):
            def forward(self, x):
                return self[2](checkpoint(middle, self[0](x), use_reentrant=False))
        model = Model(*(torch.nn.Linear(8, 8, bias=False) for _ in range(3)))
        middle = torch.compile(lambda x: x @ model[1].weight, fullgraph=True)
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(12):
            model(torch.randn(4, 8)).square().sum().backward()
            optimizer.step()
        graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
        print(json.dumps([graphs, model[1].weight.tolist(), torch.rand(()).item()]))
    """
    said = run_script(script, **receiver.variables).said
    assert said == run_script(script, instrumented=False).said
    assert (said[0], receiver.telemetry.value("training.flops")) == (1, 12 * (1024 + 2 * 1536))


def test_an_optimizers_own_compiled_products_are_not_model_flops(finish):
    model = nn.Linear(8, 8, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    orthogonalized = torch.compile(lambda gradient: gradient @ gradient.t() @ gradient, backend="eager")
    for _ in range(5):
        model(torch.randn(4, 8)).sum().backward()
        model.weight.grad = orthogonalized(model.weight.grad).sign()
        optimizer.step()
    seen = finish()
    assert (seen.value("training.flops"), seen.spans("training.evaluation")) == (5 * 1024, [])


class Plain(torch.optim.Optimizer):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data.sub_(parameter.grad)


def test_an_update_compiled_as_one_graph_is_not_broken_and_the_api_can_mark_it(finish):
    model = nn.Linear(8, 1)
    optimizer, backend = Plain(model.parameters(), {}), Backend()
    update = torch.compile(lambda: optimizer.step(), backend=backend, fullgraph=True)
    for _ in otel_train.step_iterator(range(3)):
        model(torch.randn(4, 8)).sum().backward()
        update()
    assert (len(backend.graphs), backend.calls, finish().value("training.steps")) == (1, 3, 3)


@pytest.mark.parametrize("order", [(otel_train.traced_step, torch.compile), (torch.compile, otel_train.traced_step)])
def test_the_api_works_around_and_inside_compiled_functions(finish, order):
    backend = Backend()

    def function(x):
        otel_train.log(top=x.max())
        return (x * 2).sum()

    for decorate in order:
        function = decorate(function) if decorate is otel_train.traced_step else decorate(function, backend=backend)
    assert [function(torch.full([2], float(number))).item() for number in range(12)] == list(range(0, 48, 4))
    seen = finish()
    assert (seen.step_values("training.loss"), seen.scalars) == (list(range(0, 48, 4)), {"top": 11})
    assert len(backend.graphs) <= 2
    assert backend.calls >= 12
