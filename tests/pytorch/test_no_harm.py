import copy
import gc
import pickle
import weakref

import pytest
import torch
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from support.training import counts, learn, model_and_optimizer, regression, step
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from otel_train._internal.adapters.torch.model import inputs
from otel_train._internal.util import diagnostics


class Zoo(nn.Module):
    """Many layers, among them those that PyTorch runs differently when it thinks it is being traced."""

    def __init__(self):
        super().__init__()
        self.embed, self.lazy = nn.Embedding(10, 8), nn.LazyLinear(8)
        self.convolve = nn.Sequential(nn.Conv1d(6, 6, 3, padding=1), nn.BatchNorm1d(6), nn.MaxPool1d(1), nn.Dropout())
        self.recur, self.gated = nn.LSTM(8, 8, 2, batch_first=True), nn.GRU(8, 8, batch_first=True)
        self.check_in = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.teacher = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval().requires_grad_(False)
        self.register_buffer("mixing", torch.rand(1, 6, 6))
        self.register_buffer("class_weights", torch.rand(8))

    def forward(self, ids):
        x = self.convolve(self.lazy(self.embed(ids).transpose(0, 1)).transpose(0, 1))
        x = self.mixing @ x + self.teacher(x.detach())
        x = checkpoint(self.check_in, self.gated(self.recur(x)[0])[0], use_reentrant=False)
        targets = ids.masked_fill(ids > 7, -100).flatten()
        smoothed = functional.cross_entropy(x.flatten(0, 1), targets, self.class_weights, label_smoothing=0.1)
        lengths = torch.full([len(x)], 6), torch.full([len(x)], 2)
        aligned = functional.ctc_loss(x.log_softmax(-1).transpose(0, 1), ids[:, :2] % 7 + 1, *lengths)
        return smoothed + aligned + torch.linalg.svdvals(x.detach()).mean() * x.prod(-1).mean() + x.quantile(0.3)


@pytest.mark.parametrize("autocast", [False, True])
def test_losses_and_weights_are_the_same_to_the_bit(finish, instrumented, autocast):
    def train():
        torch.manual_seed(1)
        model = Zoo() if not autocast else nn.Sequential(nn.Embedding(10, 8), Zoo().check_in, nn.Linear(8, 3))
        optimizer, losses = torch.optim.AdamW(model.parameters()), []
        for rows in range(20, 40):
            with torch.autocast("cpu", enabled=autocast):
                loss = model(torch.randint(10, (rows, 6))).float().mean()
            losses.append(learn(optimizer, loss))
        return losses, [each.tolist() for each in model.state_dict().values()], torch.get_rng_state().tolist()

    watched = train()
    assert finish().value("training.steps") == 20
    instrumented.uninstrument()
    assert watched == train()


def test_nothing_is_stored_on_the_model_the_optimizer_or_the_loader(finish):
    model, optimizer = model_and_optimizer()
    loader = regression()
    before = [set(vars(each)) for each in (model, optimizer, loader)]
    for batch in loader:
        step(model, optimizer, *batch)
    assert [set(vars(each)) for each in (model, optimizer, loader)] == before
    assert b"otel_train" not in pickle.dumps((model, optimizer, loader, torch.save))
    assert len(iter(loader)) == 3
    twin = copy.deepcopy(model)
    for parameter in twin.parameters():
        nn.init.zeros_(parameter)
    assert twin(torch.ones(8)).item() == 0 != model(torch.ones(8)).item()


def test_nothing_of_the_training_is_kept_alive(finish):
    def train():
        model, optimizer = model_and_optimizer()
        batches = iter(regression())
        x, _ = next(batches)
        loss = model(x).mean()
        learn(optimizer, loss)
        return [weakref.ref(each) for each in (x, loss, model, model[0].weight, optimizer, batches)]

    train()  # PyTorch's own imports on the first update hold frames for a while
    gc.disable()
    try:
        assert [reference() for reference in train()] == [None] * 6
    finally:
        gc.enable()


def test_a_layer_taken_out_of_a_live_model_is_freed(finish):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model(torch.ones(4, 8))
    weight = weakref.ref(model[1].weight)
    del model[1]
    assert weight() is None


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_tracing_and_exporting_a_model_work_and_are_not_counted(finish):
    model, optimizer = model_and_optimizer()
    x = torch.randn(4, 8)
    step(model, optimizer)
    expected = model(x)
    learn(optimizer, expected.mean() * 0)
    copies = [torch.fx.symbolic_trace(model), torch.export.export(model, (x,)).module(), torch.func.vmap(model)]
    if hasattr(torch.jit, "script"):
        copies += [torch.jit.script(model), torch.jit.trace(model, x)]
    for each in copies:
        torch.testing.assert_close(each(x), expected)
    assert counts(finish())[:2] == (2, 8)


def test_an_error_in_the_model_passes_through_and_leaves_no_watch_behind(finish):
    model, optimizer = model_and_optimizer()
    keys = str(torch._C._dispatch_tls_local_include_set())
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        model(torch.ones(4, 3))
    assert str(torch._C._dispatch_tls_local_include_set()) == keys
    step(model, optimizer)
    assert counts(finish()) == (1, 4, 0, 0)


def test_uninstrument_puts_everything_back_and_instrument_works_again(finish, instrumented):
    def patched():
        loader = torch.utils.data.DataLoader
        targets = [nn.Module.__call__, torch.autograd.backward, torch.save, loader.__iter__]
        return ["otel_train" in each.__code__.co_filename for each in targets]

    model, optimizer = model_and_optimizer()
    step(model, optimizer)
    assert all(patched())
    instrumented.uninstrument()
    assert not any(patched())
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)
    step(model, optimizer)
    instrumented.instrument()
    for _ in range(2):
        step(model, optimizer)
        schedule.step()
    runs = finish().runs()
    assert [(run.value("training.steps"), run.value("training.learning_rate")) for run in runs] == [
        (1, 0.01),
        (2, 0.005),
    ]


def test_a_fault_switches_off_one_probe_with_one_warning(finish, monkeypatch, capsys):
    monkeypatch.delenv("OTEL_TRAIN_STRICT")
    monkeypatch.setattr(diagnostics, "strict", False)
    monkeypatch.setattr(inputs, "rows", lambda *_: 1 / 0)
    model, optimizer = model_and_optimizer()
    losses = [step(model, optimizer, *batch) for batch in regression()]
    (warning,) = capsys.readouterr().err.splitlines()
    assert "watching models is switched off" in warning
    seen = finish()
    assert (seen.step_values("training.loss"), seen.value("training.flops")) == (losses, None)


def test_instrument_takes_providers_as_other_instrumentors_do(finish, instrumented):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    instrumented.uninstrument()
    instrumented.instrument(tracer_provider=provider)
    step(*model_and_optimizer())
    instrumented.uninstrument()
    assert [span.name for span in exporter.get_finished_spans()] == ["training.step", "training.run"]
    instrumented.instrument()
    step(*model_and_optimizer())
    assert (len(finish().spans("training.step")), len(exporter.get_finished_spans())) == (1, 2)
