"""Hangs in real processes. Each lasts until the test has seen it reported, and then ends it through stdin."""

import pytest

QUICK = {"OTEL_TRAIN_STALL_TIMEOUT": "1s", "OTEL_METRIC_EXPORT_INTERVAL": "600000"}

HANGS = """
    import time, torch
    from torch import nn
    hangs = {1: "backward", 3: "data", 4: "forward", 5: "backward", 6: "optimizer", 7: "other"}
    def hang_in(phase):
        if hangs.get(number) == phase:
            input()

    class Data(list):
        def __getitem__(self, index):
            global number
            number = index + 1
            hang_in("data")
            return torch.ones(2)

    class SlowToSave:
        def __reduce__(self):
            time.sleep(2)
            return int, ()

    model = nn.Linear(2, 1)
    model.register_forward_hook(lambda *_: hang_in("forward"))
    model.weight.register_hook(lambda _: hang_in("backward"))
    optimizer = torch.optim.SGD(model.parameters())
    optimizer.register_step_pre_hook(lambda *_: hang_in("optimizer"))
    for batch in torch.utils.data.DataLoader(Data(range(8))):
        hang_in("other")
        model(batch).sum().backward()
        optimizer.step()
        if number == 2:
            torch.save(SlowToSave(), "slow.pt")
"""


def test_each_hang_is_reported_once_while_it_lasts_with_its_phase_and_stack(start_script, receiver):
    running = start_script(HANGS, OTEL_TRAIN_FIRST_STEP_TIMEOUT="4s", **QUICK, **receiver.variables)
    expected = [(1, "backward"), (3, "data"), (4, "forward"), (5, "backward"), (6, "optimizer"), (7, "other")]
    for count in range(1, len(expected) + 1):
        receiver.wait_for(lambda seen, count=count: len(seen.named("stall")) == seen.value("training.stalls") == count)
        seen = receiver.telemetry
        assert seen.value("training.run.idle_time") > seen.value("training.run.stall_threshold")
        assert (seen.state, seen.value("training.step.throughput")) == ("running", None)
        running.say()
    said, stalls = running.outcome().stderr, seen.named("stall")
    assert [(each["training.step.number"], each["training.phase.name"]) for each in stalls] == expected
    assert all(each["code.stacktrace"].endswith('train.py", line 7, in hang_in') for each in stalls)
    assert (said.count("otel-train: stalled at step"), said.count("line 7, in hang_in")) == (6, 6)
    assert seen.phases["stalled"] > 4 + 5 * 1
    assert seen.phases["checkpoint"] > 2
    assert sum(seen.phases.values()) == pytest.approx(seen.value("training.run.elapsed_time"))


def test_a_nan_is_sent_at_once_and_a_hang_between_steps_is_a_stall(start_script, receiver):
    script = """
        import otel_train
        def epoch():
            for loss in otel_train.step_iterator([1.0, float("nan"), float("nan")]):
                otel_train.log(loss=loss)
        for _ in range(2):
            epoch()
            input()
    """
    running = start_script(script, OTEL_TRAIN_IDLE_TIMEOUT="1s", **QUICK, **receiver.variables)
    receiver.wait_for(lambda seen: seen.named("nonfinite") and seen.value("training.nonfinite_steps") == 2)
    assert receiver.wait_for(lambda seen: seen.named("stall"))[0]["training.step.number"] == 4
    assert receiver.telemetry.state == "running"
    running.kill()


LEAVING = {
    "other work": "train()\nwhile input(): pass",
    "in the same function": "for _ in range(3): step()\nwhile input(): pass",
    "a thread that has ended": "threading.Thread(target=train).start()\ninput()",
    "a pool's job": "concurrent.futures.ThreadPoolExecutor().submit(train)\ninput()",
}
LOOP = """
import concurrent.futures, threading, otel_train
step = otel_train.traced_step(int)
def train():
    for _ in range(3):
        step()
"""


@pytest.mark.parametrize("way", LEAVING)
def test_a_run_whose_script_has_left_its_loop_is_closed_with_no_stall(start_script, receiver, way):
    running = start_script(LOOP + LEAVING[way], OTEL_TRAIN_IDLE_TIMEOUT="1s", **QUICK, **receiver.variables)
    receiver.wait_for(lambda seen: seen.spans("training.run") and seen.all_points and seen.state == "completed")
    running.say()
    assert "stall" not in running.outcome().stderr
    assert (receiver.telemetry.value("training.steps"), len(receiver.telemetry.runs())) == (3, 1)


def test_a_run_begun_by_init_stays_open_after_its_loop_with_no_threshold(start_script, receiver):
    script = LOOP + "otel_train.init()\ntrain()\ninput()\ntrain()"
    variables = {**QUICK, "OTEL_METRIC_EXPORT_INTERVAL": "200", **receiver.variables}
    running = start_script(script, OTEL_TRAIN_IDLE_TIMEOUT="1s", **variables)
    receiver.wait_for(lambda seen: (seen.value("training.run.idle_time") or 0) > 2.5)
    seen = receiver.telemetry
    assert (seen.state, seen.value("training.run.stall_threshold")) == ("running", None)
    running.say()
    running.outcome()
    assert (seen.named("stall"), seen.value("training.steps")) == ([], 6)
