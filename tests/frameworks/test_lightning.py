import importlib
import math
import os
import signal
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.tuner import Tuner
from support.monitoring import eventually
from support.reports import report_in
from support.training import counts, regression
from torch import nn

import otel_train
from otel_train.instrumentation.lightning import LightningInstrumentor, TelemetryCallback

pytestmark = pytest.mark.filterwarnings("ignore")
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


class Learning:
    """With no `forward`."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.lr, self.batch_size, self.losses = nn.Linear(8, 8), nn.Linear(8, 1), 0.01, 4, []

    def loss(self, batch):
        return (self.second(self.first(batch[0])) - batch[1]).square().mean()

    def training_step(self, batch):
        self.losses.append((loss := self.loss(batch)).item())
        self.log("rows", float(len(batch[0])), on_step=True, on_epoch=True, reduce_fx="sum")
        return loss

    def validation_step(self, batch):
        self.log("score", 1.0)
        return self.loss(batch)

    def train_dataloader(self):
        return regression(16, self.batch_size)

    def val_dataloader(self):
        return regression()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.lr)


class Model(Learning, pl.LightningModule):
    pass


class TwoOptimizers(Model):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        for optimizer in self.optimizers():
            optimizer.zero_grad()
            self.manual_backward(self.loss(batch))
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.Adam(layer.parameters()) for layer in (self.first, self.second)]


def trainer(*with_callbacks, package=pl, **options):
    return package.Trainer(callbacks=list(with_callbacks), **{"enable_checkpointing": False, **QUIET, **options})


def plan(seen):
    return [seen.value(f"training.{name}") for name in ("steps", "run.step", "run.planned_steps")]


@pytest.fixture(autouse=True)
def undone(instrument):
    pass


@pytest.fixture
def on(instrument):
    instrument(LightningInstrumentor)


@pytest.mark.parametrize("name", ["lightning.pytorch", "pytorch_lightning"])
@pytest.mark.parametrize(("instrumented", "own"), [(True, 0), (False, 1), (True, 2)])
def test_the_instrumentor_and_the_callback_count_once_alone_or_together(finish, instrument, name, instrumented, own):
    package = importlib.import_module(name)
    if instrumented:
        instrument(LightningInstrumentor)
    model = type("Model", (Learning, package.LightningModule), {})()
    model.hparams.update(width=8, hub_token="hf_abc")
    fitting = trainer(
        *[TelemetryCallback() for _ in range(own)], package=package, max_epochs=2, enable_checkpointing=True
    )
    listed = list(fitting.callbacks)
    fitting.fit(model)
    seen = finish()
    assert (counts(seen), plan(seen), fitting.callbacks) == ((8, 32, 2, 2), [8, 8, 8], listed)
    assert seen.step_values("training.loss") == model.losses
    assert seen.value("training.flops") == 32 * (4 * 64 + 6 * 8)
    assert {name: seen.scalars[name] for name in ("rows_epoch", "score")} == {"rows_epoch": 16, "score": 1}
    saved, run = Path(fitting.checkpoint_callback.best_model_path), seen.span("training.run")
    last = seen.spans("training.checkpoint")[1]
    assert (last["training.checkpoint.path"], last["training.checkpoint.size"]) == (str(saved), saved.stat().st_size)
    assert (run["training.hyperparameter.width"], "hf_abc" in str(run.attributes)) == (8, False)
    assert b"otel_train" not in saved.read_bytes()


def test_weights_are_the_same_to_the_bit(finish, instrument):
    def weights():
        torch.manual_seed(0)
        trainer(max_epochs=2).fit(model := Model())
        return [each.tolist() for each in model.parameters()], torch.get_rng_state().tolist()

    bare = weights()
    instrument(LightningInstrumentor)
    assert (weights(), finish().value("training.steps")) == (bare, 8)


def test_two_optimizers_with_ten_max_steps_are_five_steps_of_five_and_resume_from_there(on, finish):
    (first := trainer(max_steps=10)).fit(TwoOptimizers())
    first.save_checkpoint("last.ckpt")
    assert plan(finish()) == [5, 5, 5]
    trainer(max_steps=16).fit(TwoOptimizers(), ckpt_path="last.ckpt")
    assert plan(finish().newest()) == [3, 8, 8]


def test_changing_accumulation_is_planned_from_the_start(on, finish, live):
    planned = []
    watcher = callbacks.LambdaCallback(on_train_epoch_end=lambda *_: planned.append(live().planned_steps))
    trainer(callbacks.GradientAccumulationScheduler({0: 3, 1: 2, 3: 1}), watcher, max_epochs=4).fit(model := Model())
    seen = finish()
    assert (planned, seen.step_values("training.samples")) == ([10] * 4, [12, 4, *[8] * 4, *[4] * 4])
    assert seen.step_values("training.loss")[0] == pytest.approx(sum(model.losses[:3]) / 3)


def test_a_run_resumed_within_an_epoch_goes_on_from_its_step(on, finish):
    saving = callbacks.ModelCheckpoint(".", "{step}", every_n_train_steps=6)
    trainer(saving, max_steps=6, enable_checkpointing=True).fit(Model())
    finish()
    (second := trainer(max_epochs=3)).fit(Model(), ckpt_path="step=6.ckpt")
    seen = finish().newest()
    assert plan(seen) == [second.global_step - 6, second.global_step, second.global_step]
    assert seen.span("training.checkpoint")["training.checkpoint.operation"] == "load"


def test_a_resume_after_a_whole_epoch_has_not_lost_its_place_in_the_data(on, finish, tmp_path, monkeypatch):
    monkeypatch.setenv("OTEL_TRAIN_DIR", str(tmp_path / "records"))
    data = regression(48, 4)
    (first := trainer(max_epochs=2, limit_val_batches=0)).fit(Model(), data)
    first.save_checkpoint("last.ckpt"), finish()
    trainer(max_epochs=3, limit_val_batches=0).fit(Model(), data, ckpt_path="last.ckpt"), finish()
    found = report_in()
    assert (found["steps"], found["checks"]["bad_resume"]["status"]) == (36, "passed")


def test_an_endless_plan_gets_its_eta_from_max_time(on, finish, live):
    left = []

    def look(fitting, *_):
        if fitting.global_step == 3:
            left.append(live().remaining_time)
            fitting.should_stop = True

    trainer(callbacks.LambdaCallback(on_train_batch_end=look), max_epochs=-1, max_time="00:01:00:00").fit(Model())
    assert left == [pytest.approx(3600, abs=120)]
    assert finish().span("training.run")["training.run.stop_reason"] == "requested"


@pytest.mark.parametrize(("reason", "steps"), [("early_stopping", 8), ("max_time", 1)])
def test_stopping_early_is_a_completed_run_with_the_reason(on, finish, capsys, reason, steps):
    timer = callbacks.Timer({"hours": 1})
    hurry = callbacks.LambdaCallback(
        on_train_batch_start=lambda *_: timer.load_state_dict({"time_elapsed": {"train": 3600}})
    )
    stoppers = [hurry, timer] if reason == "max_time" else [callbacks.EarlyStopping("score", patience=1)]
    trainer(*stoppers, max_epochs=10).fit(Model())
    seen = finish()
    (end,) = seen.named("run.end")
    assert (seen.state, end["training.run.stop_reason"]) == ("completed", reason)
    assert seen.value("training.steps") == steps
    assert f"completed ({reason})" in capsys.readouterr().err


def test_tuner_searches_are_not_training(on, finish):
    model, fitting = Model(), trainer(max_epochs=1)
    Tuner(fitting).lr_find(model, num_training=5, update_attr=False)
    Tuner(fitting).scale_batch_size(model, max_trials=1, steps_per_trial=2)
    assert finish().all_spans == []
    model.batch_size = 4
    (fitting := trainer(callbacks.LearningRateFinder(num_training_steps=5, update_attr=False), max_epochs=2)).fit(model)
    seen = finish()
    assert seen.step_values("training.step.number") == [*range(1, fitting.global_step + 1)] != []
    assert (seen.value("training.samples"), seen.spans("training.checkpoint")) == (4 * fitting.global_step, [])


def test_fits_of_one_model_are_one_run_with_its_test_and_another_model_begins_a_new_one(on, finish):
    model = Model()
    for _ in range(2):
        (fitting := trainer(max_epochs=1)).fit(model)
    fitting.validate(model, verbose=False)
    trainer(max_epochs=1).fit(Model())
    assert [(counts(run), plan(run)) for run in finish().runs()] == [((8, 32, 2, 3), [8] * 3), ((4, 16, 1, 1), [4] * 3)]


def test_a_fit_inside_a_callback_is_no_part_of_the_run(on, finish):
    probe = callbacks.LambdaCallback(on_train_epoch_end=lambda *_: trainer(max_epochs=1).fit(Model()))
    trainer(probe, max_epochs=2).fit(Model())
    assert [counts(run) for run in finish().runs()] == [(8, 32, 2, 2)]


def test_the_scripts_own_marks_outrank_the_trainer(on, finish):
    class Marked(Model):
        training_step = otel_train.traced_step(Learning.training_step, samples=7)

    trainer(max_epochs=1, accumulate_grad_batches=2).fit(Marked())
    assert counts(finish()) == (4, 28, 1, 1)


@pytest.mark.parametrize("instrumented", [True, False])
def test_a_caught_exception_fails_the_run_and_its_step(finish, instrument, instrumented):
    class Failing(Model):
        def training_step(self, batch):
            return super().training_step(batch) * (math.nan if self.global_step == 1 else 1 / (2 - self.global_step))

    if instrumented:
        instrument(LightningInstrumentor)
    with pytest.raises(ZeroDivisionError):
        trainer(*[TelemetryCallback()] * (not instrumented), max_epochs=1).fit(Failing())
    otel_train.traced_step(int)()
    failed = finish().runs()[0]
    assert (failed.state, [span.failed for span in failed.spans("training.step")]) == ("failed", [False, True, True])
    assert failed.named("nonfinite")[0]["training.step.number"] == 2


def test_an_asynchronous_save_is_one_checkpoint_with_its_size(on, finish):
    saving = callbacks.ModelCheckpoint(".", "last")
    trainer(saving, max_epochs=1, enable_checkpointing=True, plugins=[pl.plugins.AsyncCheckpointIO()]).fit(Model())
    assert finish().span("training.checkpoint")["training.checkpoint.size"] == Path("last.ckpt").stat().st_size


def test_a_version_that_is_not_supported_gets_one_warning_and_the_pytorch_hooks(
    finish, instrument, monkeypatch, capsys
):
    monkeypatch.setattr("lightning.__version__", "3.0.0")
    instrument(LightningInstrumentor)
    trainer(TelemetryCallback(), max_epochs=2, num_sanity_val_steps=0).fit(Model())
    seen = finish()
    assert (counts(seen), seen.info["training.framework"]) == ((8, 32, 2, 2), "torch")
    assert capsys.readouterr().err.count("lightning 3.0.0 is not supported") == 1


DDP = """
    import sys, lightning, torch

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 1)
        def training_step(self, batch):
            if self.global_step == 3 and sys.argv[1] == "auto":
                print(flush=True), input()
            return self.layer(batch).sum()
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    if __name__ == "__main__":
        devices = 1 if sys.argv[1] == "auto" else 2
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(accelerator="cpu", devices=devices, strategy=sys.argv[1], max_epochs=2, **quiet)
        trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(24, 2), 4))
"""


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_the_ranks_of_lightnings_own_launcher_add_up(run_script, receiver, strategy):
    # Lightning would pick a port among those for outgoing connections, and another test may take it meanwhile.
    port = str(20_000 + os.getpid() % 5000 * 2 + (strategy == "ddp"))
    run_script(
        DDP, strategy, MASTER_PORT=port, GLOO_SOCKET_IFNAME="lo", OTEL_TRAIN_EXIT_TIMEOUT="60", **receiver.variables
    )
    runs = receiver.wait_for(lambda seen: len(seen.spans("training.run")) == 2 and seen.spans("training.run"))
    assert len({run["training.run.id"] for run in runs}) == 1
    names = ("rank", "local_rank", "steps", "samples")
    assert sorted([run[f"training.{name}"] for name in names] for run in runs) == [[0, 0, 6, 24], [1, 1, 6, 24]]


def test_lightnings_own_handling_of_sigterm_is_an_interrupted_run(start_script, receiver):
    running = start_script(DDP, "auto", **receiver.variables)
    running.read_line()
    running.send_signal(signal.SIGTERM)
    eventually(lambda: "ShdPnd:\t0000000000000000" in Path(f"/proc/{running.pid}/status").read_text())  # delivered
    running.say()
    running.outcome()
    assert (receiver.telemetry.state, receiver.telemetry.value("training.steps")) == ("interrupted", 4)
