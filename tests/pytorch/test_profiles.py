import itertools
import json
import os
import signal
from pathlib import Path

import pytest
import torch
from support.fake_record import command, report_of
from torch import nn
from torch.autograd import DeviceType
from torch.autograd.profiler_util import EventList, FunctionEvent

import otel_train
from otel_train._internal.core.figures.rates import Totals
from otel_train._internal.profiling import reading
from otel_train._internal.profiling.schedule import Schedule
from otel_train._internal.schema import parsing
from otel_train._internal.schema.settings import Settings

ON_REQUEST = """
    import sys, torch, otel_train
    weight = torch.ones(2, requires_grad=True)
    for line in sys.stdin:
        for _ in otel_train.step_iterator(range(int(line))):
            weight.sum().backward()
        print(flush=True)
"""


def train(steps, micro_steps=1, optimizers=1, after_step=lambda number: None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 2), nn.Dropout(), nn.Linear(2, 1))
    updaters = [torch.optim.SGD(model.parameters(), lr=0.01) for _ in range(optimizers)]
    batches = iter(torch.utils.data.DataLoader(torch.randn(steps * micro_steps, 2)))
    for number in range(1, steps + 1):
        for _ in range(micro_steps):
            model(next(batches)).sum().backward()
        for each in updaters:
            each.step()
        after_step(number)
    return [each.tolist() for each in model.parameters()], torch.get_rng_state().tolist()


def spans_in(path):
    events = json.loads(Path(path).read_text())["traceEvents"]
    timed = [
        (float(each["ts"]), float(each["ts"]) + float(each["dur"]), each["name"]) for each in events if "dur" in each
    ]
    return sorted(timed)


def labels_in(path):
    return [name for _, _, name in spans_in(path) if name.startswith(("step ", "micro-step "))]


def paths(telemetry):
    return [event["training.profile.path"] for event in telemetry.named("profile")]


@pytest.mark.parametrize("optimizers", [1, 2])
def test_given_steps_are_captured_with_labels_and_their_spans_and_the_report_link_to_the_trace(
    finish, tmp_path, optimizers
):
    otel_train.init(profile="150-151, 400", start_step=20, dir=tmp_path / "my records")
    train(135, micro_steps=2, optimizers=optimizers)
    telemetry = finish()
    (path,) = paths(telemetry)
    assert labels_in(path) == ["step 150", "micro-step 1", "micro-step 2", "step 151", "micro-step 1", "micro-step 2"]
    spans = spans_in(path)
    for start, end, _ in (span for span in spans if span[2].startswith("step ")):
        inside = [name.partition("#")[0] for first, last, name in spans if start <= first and last <= end]
        assert (inside.count("Optimizer.step"), inside.count("aten::linear")) == (optimizers, 4)
    linked = [
        span["training.step.number"]
        for span in telemetry.spans("training.step")
        if span.attributes.get("training.profile.path") == path
    ]
    assert linked == [150, 151]
    assert [(each["path"], each["step"]) for each in report_of(tmp_path / "my records")["profiles"]] == [(path, 150)]
    assert path in command("report", tmp_path / "my records", "--html", tmp_path / "page.html")[0]
    assert (
        f'href="my%20records/{Path(path).parent.name}/profile-rank0-step150.json"'
        in (tmp_path / "page.html").read_text()
    )


def test_a_capture_changes_no_result_and_one_that_the_run_ends_in_is_kept(finish):
    unprofiled = train(6)
    otel_train.init(profile=5)
    assert train(6) == unprofiled
    (path,) = paths(finish())
    assert labels_in(path)[::2] == ["step 5", "step 6"]
    assert not torch.autograd._profiler_enabled()


@pytest.mark.parametrize(("asked", "captured"), [("2-4", [3, 4]), ("3-5", [3, 4, 5])])
def test_with_a_spare_optimizer_a_capture_begins_at_the_third_step_at_the_earliest(finish, asked, captured):
    otel_train.init(profile=asked)
    _spare = torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=0.01)
    train(6)
    (path,) = paths(finish())
    assert labels_in(path)[::2] == [f"step {number}" for number in captured]


def test_a_capture_does_not_outlast_the_loop_for_long(finish, monkeypatch):
    monkeypatch.setattr("otel_train._internal.profiling.director._LEAST_TIME_LIMIT_SECONDS", 0)
    monkeypatch.setattr("otel_train._internal.profiling.director._TIME_LIMIT_FACTOR", 0)
    otel_train.init(profile="3-900")
    train(3)
    assert not torch.autograd._profiler_enabled()
    assert len(paths(finish())) == 1


@pytest.mark.parametrize(
    ("ours", "captured"),
    [(2, ["step 2", "step 3", "step 4"]), (6, None), (8, None)],
    ids=["before", "warm-up", "active"],
)
def test_the_scripts_own_profiler_is_never_disturbed(finish, ours, captured):
    counts = []
    otel_train.init(profile=ours, profile_steps=5)
    with torch.profiler.profile(
        schedule=torch.profiler.schedule(wait=4, warmup=2, active=3, repeat=1),
        on_trace_ready=lambda done: counts.append([each.name for each in done.events()].count("aten::linear")),
    ) as theirs:
        train(12, after_step=lambda _: theirs.step())
    assert counts == [3 * 2]
    assert [labels_in(path)[::2] for path in paths(finish())] == ([captured] if captured else [])


@pytest.mark.parametrize("also_by_the_script", [False, True])
def test_a_profiler_that_is_handed_over_is_stepped_once_a_step(finish, also_by_the_script):
    with torch.profiler.profile(schedule=torch.profiler.schedule(wait=1, warmup=1, active=2)) as theirs:
        otel_train.init(profiler=theirs)
        train(9, micro_steps=3, optimizers=2, after_step=lambda _: also_by_the_script and theirs.step())
        finish()
    assert theirs.step_num == 9 + also_by_the_script
    with pytest.raises(TypeError, match="expected one with a step"):
        otel_train.init(profiler="torch")


@pytest.mark.parametrize(("setting", "sent"), [("signal", signal.SIGURG), ("usr2", signal.SIGUSR2)])
def test_a_signal_profiles_a_running_job_and_does_not_end_it(start_script, tmp_path, setting, sent):
    running = start_script(ON_REQUEST, instrumented=False, OTEL_TRAIN_PROFILE=setting, OTEL_TRAIN_PROFILE_STEPS="1")
    running.say(10), running.read_line()
    os.kill(running.pid, sent)
    running.say(2), running.outcome()
    found = report_of(tmp_path / ".otel-train")
    assert (found["state"], [each["trigger"] for each in found["profiles"]]) == ("completed", ["signal"])
    assert labels_in(found["profiles"][0]["path"]) == ["step 12"]


def test_a_slowdown_asks_for_a_capture_at_most_every_half_hour_and_a_single_slow_step_does_not():
    schedule, totals, asked = Schedule(Settings(profile=("slow",)), 0), Totals(), []
    for number in range(1, 30_000):
        totals.add(1, 30 if number == 50 else 1.5 if number > 100 and number % 100 < 20 else 1, None, None, None)
        schedule.look(totals, totals.seconds)
        if schedule.due(number):
            asked.append(totals.seconds)
    assert 129 < asked[0] < 150
    assert len(asked) == 5
    assert min(later - earlier for earlier, later in itertools.pairwise(asked)) >= 1800


@pytest.mark.parametrize(("ranks", "capturing"), [(None, [0]), (("1", "3"), [1, 3]), (("all",), [0, 1, 2, 3])])
def test_only_the_chosen_ranks_capture(ranks, capturing):
    settings = Settings(profile=("5",), profile_ranks=ranks)
    assert [rank for rank in range(4) if Schedule(settings, rank).due(4)] == capturing


def test_triggers_as_people_type_them():
    assert parsing.profile_triggers(" '100, 2k - 2002; Auto SIGUSR1' ") == ("100", "2000-2002", "slow", "SIGUSR1")
    assert parsing.profile_triggers([7, range(10, 13), "off"]) == ("7", "10-12")
    for typed in "1,000", "9-5", "SIGKILL", "-3", "true":
        with pytest.raises(ValueError, match=r"^$"):
            parsing.profile_triggers(typed)


def test_the_report_names_a_profiles_largest_operators_and_no_device_figures_on_a_cpu(finish, tmp_path):
    otel_train.init(profile="3-4", dir=tmp_path)
    optimizer = torch.optim.SGD((model := nn.Linear(1000, 1000)).parameters())
    for _ in range(6):
        model(torch.ones(500, 1000)).sum().backward()
        optimizer.step()
    finish()
    (profile,) = report_of("--dir", tmp_path)["profiles"]
    assert {each["name"] for each in profile["operators"][:2]} == {"aten::addmm", "aten::mm"}
    assert 0 < sum(each["share"] for each in profile["operators"]) <= 1
    assert (profile["device_idle"], profile["syncs"]) == (None, None)
    assert "Largest operators, by their time on the CPU: aten::" in command("report", "--dir", tmp_path)[0]


def test_a_devices_idle_share_and_syncs_are_read_from_its_events():
    def event(name, start, end, device=DeviceType.CPU):
        return FunctionEvent(next(numbers), name, 1, start, end, stack=[], use_device="cuda", device_type=device)

    numbers = itertools.count()
    events = [event("step 3", 0, 100), event("aten::mm", 0, 5), event("aten::item", 10, 60)]
    events += [event("aten::_local_scalar_dense", 11, 59), event("cudaStreamSynchronize", 12, 58)]
    events += [event("cudaDeviceSynchronize", 101, 102), event("step 3", 0, 100, DeviceType.CUDA)]
    events += [event("gemm", 0, 40, DeviceType.CUDA), event("copy", 30, 60, DeviceType.CUDA)]
    events[1].append_kernel("gemm", 0, 40)
    listed = EventList(events, use_device="cuda")
    listed._build_tree()
    assert reading.read(listed) == ([("aten::mm", 0.4)], 0.4, {"aten::item": 1})
