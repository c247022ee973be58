import gc
import math
import weakref

import pytest
import torch
from support.training import learn, model_and_optimizer, step
from torch import nn

import otel_train

NAN = torch.full((4, 8), math.nan)
BYTES = 2**55


def test_one_nan_among_thousands_of_fast_steps_is_named_with_the_last_good_checkpoint(finish, tmp_path, capsys):
    otel_train.init(step_spans="none", rank=3)
    weight = nn.Parameter(torch.ones(()))
    optimizer = torch.optim.SGD([weight], lr=0)
    for number in range(1, 3001):
        learn(optimizer, weight + (math.nan if number == 2345 else 0))
        if number % 1000 == 0:
            torch.save(weight, tmp_path / f"{number}.pt")
    seen = finish()
    (event,) = seen.named("nonfinite")
    assert (event["training.step.number"], event["training.rank"], event.severity) == (2345, 3, "ERROR")
    assert event["training.checkpoint.path"] == str(tmp_path / "2000.pt")
    assert (event["training.checkpoint.step.number"], event["training.nonfinite.value"]) == (2000, "nan")
    assert (seen.value("training.nonfinite_steps"), seen.state) == (1, "completed")
    assert "the loss is nan at step 2,345 on rank 3" in capsys.readouterr().err


@pytest.mark.parametrize("good_steps", [0, 3])
def test_raise_stops_the_run_before_the_update_spoils_the_weights(finish, monkeypatch, good_steps):
    monkeypatch.setenv("OTEL_TRAIN_ON_NONFINITE", "raise")
    model, optimizer = model_and_optimizer()
    for _ in range(good_steps):
        step(model, optimizer)
    for _ in range(2):
        with pytest.raises(otel_train.NonFiniteError, match=f"the loss is nan at step {good_steps + 1} on rank 0"):
            step(model, optimizer, NAN)
    loss = step(model, optimizer)
    seen = finish()
    assert (seen.value("training.steps"), seen.value("training.loss")) == (good_steps + 1, pytest.approx(loss))
    assert len(seen.named("nonfinite")) == 1


def test_raise_works_for_marked_steps_and_fails_the_run(finish):
    train, done = otel_train.traced_step(float), []
    with pytest.raises(otel_train.NonFiniteError, match="inf at step 3"), otel_train.init(on_nonfinite="raise"):
        done.extend(train(loss) for loss in ("1", "1", "inf", "1"))
    seen = finish()
    assert (done, seen.state, seen.named("run.end")[0]["error.type"]) == ([1, 1], "failed", "NonFiniteError")


def test_raise_works_for_a_watched_gradient_norm_and_a_logged_value(finish):
    otel_train.init(on_nonfinite="raise", watch="gradient_norm, reward")
    model, optimizer = model_and_optimizer()
    step(model, optimizer)
    otel_train.log(other=math.nan)
    with pytest.raises(otel_train.NonFiniteError, match="reward is nan at step 1"):
        otel_train.log(reward=torch.tensor(math.nan))
    (model(torch.ones(8)) * 0).abs().sqrt().sum().backward()
    with pytest.raises(otel_train.NonFiniteError, match="gradient_norm is nan at step 2"):
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    assert finish().by("training.nonfinite_values", "training.scalar.name") == {"reward": 1, "gradient_norm": 1}


@pytest.mark.parametrize("typed", ["[a, train loss]", '["a","train loss"]', "a train loss", "a,train*"])
def test_watched_names_are_read_as_typed_and_one_that_never_matched_is_named(finish, monkeypatch, capsys, typed):
    monkeypatch.setenv("OTEL_TRAIN_WATCH", typed.replace("a", "rewrad a", 1))
    step(*model_and_optimizer())
    otel_train.log({"a": math.nan, "train loss": math.inf, "reward": math.nan})
    assert finish().by("training.nonfinite_values", "training.scalar.name") == {"a": 1, "train loss": 1}
    (warning,) = [line for line in capsys.readouterr().err.splitlines() if "OTEL_TRAIN_WATCH" in line]
    assert ("names 'rewrad', which no value has matched" in warning, "reward" in warning) == (True, True)


@pytest.mark.parametrize("fused", [False, True])
def test_updates_that_a_scaler_skips_are_counted_and_raise_no_alarm(finish, fused):
    otel_train.init(on_nonfinite="raise", watch="*")
    model = nn.Linear(8, 1)
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    scaler, skipped = torch.amp.GradScaler("cpu", init_scale=2.0**19), 0
    for _ in range(12):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = model(torch.ones(1, 8)).float().sum()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scale = scaler.get_scale()
        scaler.step(optimizer)
        scaler.update()
        skipped += scaler.get_scale() < scale
    seen = finish()
    figures = [seen.value(f"training.{name}") for name in ("steps", "skipped_steps", "loss_scale", "nonfinite_steps")]
    assert figures == [12, skipped, scaler.get_scale(), 0]
    assert (skipped, [event.name for event in seen.events]) == (4, ["training.run.start", "training.run.end"])


def test_a_spike_has_an_event_and_a_span(finish):
    model, optimizer = model_and_optimizer()
    losses = [
        step(model, optimizer, torch.randn(64, 8), torch.randn(64, 1) * (4 if n == 250 else 1)) for n in range(300)
    ]
    seen = finish()
    (event,) = seen.named("loss_spike")
    assert (event["training.step.number"], event["training.loss"]) == (251, losses[250])
    assert (seen.value("training.loss_spikes"), seen.value("training.skipped_steps")) == (1, None)
    assert 251 in seen.step_values("training.step.number")


class Greedy(nn.Linear):
    def forward(self, x, size=0):
        self.activation = weakref.ref(result := super().forward(x))
        torch.empty(size, dtype=torch.uint8)
        return result


@pytest.mark.parametrize("good_steps", [0, 2])
def test_running_out_of_memory_gives_one_event_and_holds_no_tensor(finish, good_steps):
    model = Greedy(8, 1)
    optimizer = torch.optim.SGD(model.parameters())
    train = otel_train.traced_step(lambda size: learn(optimizer, model(torch.ones(8), size).sum()))
    for _ in range(good_steps):
        train(0)
    gc.disable()
    try:
        train(BYTES)
    except RuntimeError:
        pass
    finally:
        freed = model.activation() is None
        gc.enable()
    train(0)
    seen = finish()
    (event,) = seen.named("out_of_memory")
    assert (freed, event["training.step.number"], seen.state) == (True, good_steps + 1, "completed")
    assert f"you tried to allocate {BYTES} bytes" in event["exception.message"]
    assert 0 < event["training.process.memory.usage"] < event["training.host.memory.limit"]
