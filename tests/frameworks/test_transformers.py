import math
from pathlib import Path

import pytest
import torch
import transformers
from accelerate import Accelerator
from support.frameworks import REPEATED_SAVES
from support.training import counts, model_and_optimizer, regression
from transformers import Trainer, TrainingArguments

from otel_train.instrumentation.transformers import TelemetryCallback, TransformersInstrumentor

pytestmark = pytest.mark.filterwarnings("ignore")


class Given(torch.nn.Module):
    """Its loss is its label."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def forward(self, labels):
        return {"loss": labels.mean() + self.weight * 0}


class InOrder(Trainer):
    def _get_train_sampler(self, *_):
        return torch.utils.data.SequentialSampler(self.train_dataset)

    def training_step(self, *args, **kwargs):
        return super().training_step(*args, **kwargs)


def given(losses, *callbacks, **options):
    rows = [{"labels": float(loss)} for loss in losses]
    return InOrder(Given(), arguments(**options), train_dataset=rows, eval_dataset=rows, callbacks=list(callbacks))


def arguments(**options):
    usual = {"per_device_train_batch_size": 1, "num_train_epochs": 1, "save_strategy": "no", "disable_tqdm": True}
    return TrainingArguments("out", **{**usual, "report_to": [], "use_cpu": True, **options})


def language_model(**options):
    config = transformers.GPT2Config(
        vocab_size=20, n_positions=8, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    masks = [[1] * 8, [1] * 3 + [0] * 5] * 2
    rows = [{"input_ids": [5] * 8, "attention_mask": mask, "labels": [-100] * 2 + [5] * 6} for mask in masks]
    chosen = arguments(per_device_train_batch_size=2, **options)
    return Trainer(transformers.GPT2LMHeadModel(config), chosen, train_dataset=rows)


@pytest.fixture
def on(instrument):
    instrument(TransformersInstrumentor)


def test_each_steps_real_loss_is_seen_whatever_the_log_and_its_filter_say(on, finish):
    given([2, 2, math.nan, 2], logging_steps=100).train()
    seen = finish()
    assert seen.step_values("training.loss") == pytest.approx([2, 2, math.nan, 2], nan_ok=True)
    assert [event["training.step.number"] for event in seen.named("nonfinite")] == [3]


@pytest.mark.parametrize(("instrumented", "own"), [(True, 0), (False, 1), (True, 2)])
def test_the_instrumentor_and_the_callback_count_once_alone_or_together(finish, instrument, instrumented, own):
    if instrumented:
        instrument(TransformersInstrumentor)
    options = {"eval_strategy": "epoch", "save_strategy": "epoch", "hub_token": "hf_abc", "run_name": "x", "seed": 7}
    trainer = given(
        [1, 3, 5, 7], *[TelemetryCallback] * own, gradient_accumulation_steps=2, num_train_epochs=2, **options
    )
    listed = len(trainer.callback_handler.callbacks)
    trainer.train()
    trainer.save_model("final")
    seen = finish()
    assert (counts(seen), len(trainer.callback_handler.callbacks)) == ((4, 8, 2, 2), listed)
    assert (seen.step_values("training.loss"), seen.step_values("training.step.micro_steps")) == ([2, 6] * 2, [2] * 4)
    assert (seen.scalars["eval_loss"], seen.value("training.run.planned_steps")) == (4, 4)
    paths = [span["training.checkpoint.path"] for span in seen.spans("training.checkpoint")]
    relative = ["out/checkpoint-2", *["out/checkpoint-4"] * (1 + REPEATED_SAVES), "final"]
    assert paths == [str(Path(each).absolute()) for each in relative]
    assert seen.value("training.checkpoint.size") == sum(file.stat().st_size for file in Path("final").iterdir())
    run = seen.span("training.run")
    assert (run["training.hyperparameter.seed"], "hf_abc" in str(run.attributes)) == (7, False)
    assert not any(b"otel_train" in file.read_bytes() for file in Path("out/checkpoint-4").iterdir())


def test_the_callback_counts_steps_and_losses_with_the_pytorch_hooks_disabled(finish, instrument, monkeypatch):
    monkeypatch.setenv("OTEL_PYTHON_DISABLED_INSTRUMENTATIONS", "keras, torch")
    given([1, 3], TelemetryCallback()).train()
    seen = finish()
    assert (seen.step_values("training.loss"), seen.value("training.samples")) == ([1, 3], None)


def test_tokens_leave_out_padding_and_flops_are_counted(on, finish):
    language_model().train()
    seen = finish()
    assert (seen.value("training.tokens"), seen.info["training.source.flops"]) == (22, "counted")
    assert seen.value("training.flops") == 32 * (6 * (12 * 8 * 8 + 8 * 20) + 12 * 8 * 8)


def test_total_flos_is_the_fallback_and_is_named(on, finish, capsys):
    class Custom(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x @ torch.eye(8))
        backward = staticmethod(lambda _, gradient: gradient)

    trainer = language_model(logging_steps=1)
    trainer.model.transformer.ln_f.register_forward_hook(lambda _, __, output: Custom.apply(output))
    trainer.train()
    seen = finish()
    assert (seen.value("training.flops"), seen.info["training.source.flops"]) == (
        trainer.state.total_flos,
        "total_flos",
    )
    assert "total_flos" in capsys.readouterr().err


def test_a_resumed_run_goes_on_from_its_step(on, finish):
    given([1, 2, 3, 4], save_strategy="steps", save_steps=3, num_train_epochs=2).train()
    finish()
    Path("out/checkpoint-3/rng_state.pth").unlink()  # newer releases refuse to load it with PyTorch 2.4
    given([1, 2, 3, 4], num_train_epochs=2).train(resume_from_checkpoint="out/checkpoint-3")
    seen = finish().newest()
    assert (seen.step_values("training.step.number"), seen.value("training.samples")) == ([4, 5, 6, 7, 8], 5)
    assert (seen.value("training.run.planned_steps"), seen.info["training.source.start_step"]) == (8, "trainer")


def test_early_stopping_is_a_completed_run_with_the_reason(on, finish):
    options = {"eval_strategy": "epoch", "save_strategy": "epoch", "metric_for_best_model": "loss"}
    given(
        [1, 1], transformers.EarlyStoppingCallback(), num_train_epochs=9, load_best_model_at_end=True, **options
    ).train()
    seen = finish()
    assert (seen.state, seen.value("training.steps")) == ("completed", 4)
    assert seen.span("training.run")["training.run.stop_reason"] == "early_stopping"


@pytest.mark.parametrize(("batch_size", "steps"), [(4, 6), (10, 2)])
def test_a_plain_accelerate_loop_whose_loaders_read_ahead(on, finish, batch_size, steps):
    accelerator = Accelerator(cpu=True)
    model, optimizer, training, held_out = accelerator.prepare(
        *model_and_optimizer(), regression(10, batch_size), regression()
    )
    for _ in range(2):
        model.train()
        for x, y in training:
            accelerator.backward((model(x) - y).square().mean())
            optimizer.step()
        model.eval()
        with torch.no_grad():
            for x, _ in held_out:
                model(x)
    seen = finish()
    assert (counts(seen), seen.info["training.source.samples"]) == ((steps, 20, 2, 2), "loader")
