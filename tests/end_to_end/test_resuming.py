"""Real runs: whether they have diverged, and which file they should be resumed from."""

import pytest
from support.fake_record import report_of
from support.launchers import NO_EXPORT

START = """
import json, os, signal, sys, torch
torch.manual_seed(0)
model = torch.nn.Linear(16, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
def loss(rows=64):
    x = torch.randn(rows, 16)
    return (model(x)[:, 0] - x.sum(1) - torch.randn(rows)).square().mean()
def step(extra=0.0):
    optimizer.zero_grad()
    (found := loss() + extra).backward()
    optimizer.step()
    return found.item()
"""


@pytest.fixture
def train(run_script, tmp_path):
    def run(script, code=0):
        outcome = run_script(START + script, code=code, **NO_EXPORT)
        return outcome, report_of("--dir", tmp_path)["verdict"]

    return run


def test_a_warm_up_that_goes_too_high_is_resumed_from_before_its_weights_are_ruined(train, tmp_path):
    script = """
losses = []
for number in range(1, 701):
    optimizer.param_groups[0]["lr"] = 2 * number / 1000
    losses.append(step())
    if number % 50 == 0:
        torch.save(model.state_dict(), f"s{number}.pt")
print(json.dumps(next(number for number, each in enumerate(losses, 1) if number > 100 and each > 100)))
"""
    outcome, verdict = train(script)
    assert (verdict["kind"], outcome.said - 150 <= verdict["checkpoint_step"] < outcome.said) == ("diverged", True)
    assert verdict["checkpoint_step"] < verdict["step"] < outcome.said
    assert f"last good checkpoint {verdict['checkpoint']}" in outcome.stderr


@pytest.mark.parametrize("more", ["for _ in range(size): loss().backward()", "(loss(64 * size) * size).backward()"])
def test_a_loss_that_sums_more_and_more_work_has_not_diverged(train, tmp_path, more):
    script = f"for number in range(400):\n    size = 1 + number // 50\n    optimizer.zero_grad()\n    {more}\n"
    _, verdict = train(f"optimizer.param_groups[0]['lr'] = 1e-6\n{script}    optimizer.step()")
    assert verdict["kind"] in ("healthy", "cpu_starved")
    assert "range" not in more or "training.loss_spike" not in report_of("--dir", tmp_path)["anomaly_counts"]


HANDLERS = {
    "plain": "def save(*_):",
    "one that resets itself": "def save(number, frame):\n    signal.signal(number, signal.SIG_IGN)",
    "one that deletes its arguments": "def save(number, frame):\n    del number, frame",
}
PLACES = {
    "forward": "model.register_forward_hook(stop); step()",
    "backward": "model.weight.register_hook(stop); step()",
    "data": "list(torch.utils.data.DataLoader([0], collate_fn=stop))",
    "save": "torch.save(type('Stops', (), {'__reduce_ex__': stop})(), 'usual.pt')",
}


@pytest.mark.parametrize("leave", ["sys.exit(0)", "os._exit(143)"])
@pytest.mark.parametrize(("handler", "place"), [*zip([*HANDLERS, "plain"], PLACES, strict=True)])
def test_a_save_from_a_signal_handler_counts_wherever_it_ran(train, tmp_path, handler, place, leave):
    script = f"""
{HANDLERS[handler]}
    torch.save(model.state_dict(), "last.pt")
    {leave}
signal.signal(signal.SIGTERM, save)
def stop(*_):
    torch.save(model.state_dict(), "a cache.pt")
    signal.raise_signal(signal.SIGTERM)
step(), step(), step()
{PLACES[place]}
"""
    _, verdict = train(script, code=143 if "143" in leave else 0)
    expected = "preempted", str(tmp_path / "last.pt"), 3
    assert (verdict["kind"], verdict["checkpoint"], verdict["checkpoint_step"]) == expected
    assert "a cache" not in str(report_of("--dir", tmp_path)["checkpoints"])


def test_the_weights_are_recommended_and_not_what_was_saved_after_them(train, tmp_path):
    script = """
os.makedirs(folder := "mlruns/0/9f3c1a7be2d84056a1c97e30b5d2f648/artifacts")
step(), step()
torch.save({"epoch": 1, "model": model.state_dict()}, f"{folder}/model.pt")
torch.save(optimizer.state_dict(), "second.pt")
step()
torch.save({"predictions": torch.ones(3)}, "third.pt"), torch.save([0.5, 0.4], "fourth.pt")
step(), step(float("nan"))
"""
    outcome, verdict = train(script)
    assert verdict["checkpoint"] == str(next(tmp_path.glob("mlruns/0/*/artifacts/model.pt")))
    assert f"last good checkpoint {verdict['checkpoint']}" in outcome.stderr


@pytest.mark.parametrize("has_weights", [True, False])
def test_with_no_save_seen_the_file_that_was_loaded_is_named(run_script, train, tmp_path, has_weights):
    run_script(START + "torch.save(model.state_dict(), 'start.pt'); torch.save(torch.ones(2), 'x.pt')", **NO_EXPORT)
    loads = "model.load_state_dict(torch.load('start.pt'))\n" * has_weights + "torch.load('x.pt')\n"
    _, verdict = train(loads + "step(), step(), 1 / 0", code=1)
    loaded = tmp_path / ("start.pt" if has_weights else "x.pt")
    assert f"No save of a checkpoint was seen. Before its first step the run loaded {loaded}" in verdict["evidence"]
    assert verdict["checkpoint"] == (str(loaded) if has_weights else None)
