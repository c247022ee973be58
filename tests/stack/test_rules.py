"""The alerts at their shipped timings, under promtool, for ranks that export once a minute."""

import json
import subprocess
import sys

import numpy as np
import pytest
import yaml
from stack import DEPLOY
from support.fake_record import FakeRank, report_of
from support.rules import ALERT_OF, RULES, findings, listed

from otel_train._internal.records.ranks import Rank
from otel_train._internal.schema.phases import NAMES as PHASES

pytestmark = pytest.mark.any_release

MINUTES = 500
FILES = "recording_rules.yml", "alerts.yml"


def rank(number=0, run="a", since=0, until=MINUTES, state=None, **series):
    """A sample a minute. Each keyword is a metric, as a function of the minute; None leaves it out of that export."""
    usual = {
        "training_run_elapsed_time_seconds": lambda at: 60 * (at - since),
        "training_run_step": lambda at: 1 + 600 * (at - since),
        "training_run_idle_time_seconds": lambda at: 0.5,
        "training_run_stall_threshold_seconds": lambda at: 8,
        "training_nonfinite_steps_total": lambda at: 0,
        "training_step_throughput_per_second": lambda at: 10,
        "training_checkpoint_age_seconds": lambda at: 60 * (at % 30),
        'training_checkpoint_duration_seconds_count,training_checkpoint_operation="save"': lambda at: at // 30 or None,
        **phases(data=3, forward=19, backward=38),
    }
    for each in ("running", "completed", "failed", "interrupted"):
        usual[f'training_run_status,training_run_state="{each}"'] = lambda at, each=each: int(
            each == (state if state and at == until else "running")
        )
    found = []
    for key, value in {**usual, **series}.items():
        name, _, own = key.partition(",")
        labels = f'training_run_id="{run}",training_run_name="job",training_rank="{number}",{own}'.rstrip(",")
        samples = [value(at) if since <= at <= until else None for at in range(MINUTES + 1)]
        found.append(
            {"series": f"{name}{{{labels}}}", "values": " ".join("_" if x is None else str(x) for x in samples)}
        )
    return found


def phases(**seconds_a_minute):
    return {
        f'training_phase_time_seconds_total,training_phase_name="{phase}"': lambda at, seconds=seconds: at * seconds
        for phase, seconds in seconds_a_minute.items()
    }


def after(minute, value, before=0):
    return lambda at: value if at >= minute else before


def down(since, until):
    return [{"series": 'up{job="otel-collector"}', "values": f"1x{since - 1} 0x{until - since} 1x{MINUTES}"}]


def info(size=1, **more):
    own = "".join(f',training_job_{name}="{value}"' for name, value in more.items())
    return {f'training_run_info,training_world_size="{size}"{own}': after(0, 1)}


def condition(name, since=10, **more):
    own = "".join(f',training_condition_{label}="{value}"' for label, value in more.items())
    return {f'training_run_condition,training_condition_name="{name}"{own}': after(since, 1, None)}


EVALUATING = {
    "training_run_idle_time_seconds": after(10, 100),
    "training_run_stall_threshold_seconds": after(10, 300, 8),
    **{
        key: lambda at, grown=grown: grown(min(at, 10))
        for key, grown in phases(data=3, forward=19, backward=38).items()
    },
}
LEFT_LOOP = {
    "training_run_idle_time_seconds": after(10, 200),
    "training_run_stall_threshold_seconds": after(10, None, 8),
}
QUIET = {
    "healthy": rank(0) + rank(1),
    "finished": rank(0, until=10, state="completed") + rank(1, until=10, state="completed"),
    "long evaluation": rank(0, **EVALUATING),
    "other work after the loop": rank(0, **LEFT_LOOP),
    "preempted and resumed": rank(0, until=10, state="interrupted")
    + rank(1, until=10, state="interrupted")
    + rank(0, "b", since=25),
    "elastic restart": rank(0, until=10, state="failed", **info(key="k", attempt="first", restarts_left=1))
    + rank(0, "b", since=11, **info(key="k", attempt="later")),
    "an Xid that the program caused": rank(
        0, **{'training_gpu_xid_errors_total,training_gpu_xid="31"': after(5, 1, None)}
    ),
    "at its power cap": rank(0, **{'training_gpu_throttled,training_gpu_throttle_reason="power"': after(0, 1)}),
}
NO_SAVES = {
    "training_checkpoint_age_seconds": lambda at: 60 * (at - 30) if at >= 30 else None,
    'training_checkpoint_duration_seconds_count,training_checkpoint_operation="save"': after(30, 1, None),
}
STILL = {"training_run_idle_time_seconds": after(10, 30)}
TOO_LATE = {
    "training_run_remaining_time_seconds": after(10, 900, 10),
    "training_run_time_to_limit_seconds": after(0, 600),
}
FIRING = {  # the series; a minute at which it is not firing yet, and one at which it is; the rank
    "LossNotFinite": (rank(1, since=5, training_nonfinite_steps_total=after(0, 3)), 4, 6, "1"),
    "ValueNotFinite": (rank(1, training_nonfinite_values_total=after(5, 1)), 4, 6, "1"),
    "Idle": (rank(0) + rank(1, **STILL, **condition("stalled")), 9, 10, "1"),
    "Stalled": (rank(0) + rank(1, **STILL, **condition("stalled", overdue="yes")), 9, 10, "1"),
    "Failed": (rank(0, until=10, state="interrupted") + rank(1, until=10, state="failed"), 10, 11, "1"),
    "Lost": (rank(1, until=10), 13, 14, "1"),
    "RankSilent": (rank(0) + rank(1, until=10), 15, 16, "1"),
    "NotLearning": (rank(0) + rank(1, **condition("not_learning")), 11, 12, "1"),
    "SilentMistake": (
        rank(0) + rank(1, **{'training_mistake_step,training_mistake_kind="wrong_mode"': after(10, 21, None)}),
        9,
        10,
        "",
    ),
    "MemoryGrowing": (rank(0) + rank(1, **condition("memory_growing")), 10, 11, "1"),
    "StoppedEarly": (rank(0, until=10, state="completed", **condition("stopped_early")), 9, 10, ""),
    "GpuLost": (rank(1, **{'hw_status,hw_state="failed"': after(10, 1)}), 9, 10, "1"),
    "GpuXid": (rank(1, **{'training_gpu_xid_errors_total,training_gpu_xid="79"': after(10, 1, None)}), 9, 10, "1"),
    "Straggler": (rank(0) + rank(1, **phases(data=25, backward=16)), 6, 10, "1"),
    "LossSpike": (rank(1, training_loss_spikes_total=after(5, 1)), 4, 6, "1"),
    "ThroughputDrop": (rank(0, training_step_throughput_per_second=after(70, 5, 10)), 79, 80, ""),
    "InputBound": (rank(0, **phases(data=30, backward=11)) + rank(1, **phases(data=30, backward=11)), 10, 15, ""),
    "CheckpointOverdue": (rank(0, **NO_SAVES), 125, 126, ""),
    "WillMissTimeLimit": (rank(0, **TOO_LATE), 10, 11, ""),
    "GpuHot": (rank(1, hw_temperature_celsius=after(10, 90, 70)), 14, 15, "1"),
    "GpuThrottled": (
        rank(1, **{'training_gpu_throttled,training_gpu_throttle_reason="thermal"': after(10, 1)}),
        14,
        15,
        "1",
    ),
    "GpuMemoryErrors": (rank(1, **{'hw_errors_total,error_type="uncorrected"': after(10, 1)}), 9, 10, "1"),
    "CollectorDown": (rank(0, until=10) + down(10, 40), 10, 20, ""),
}
FINDING_OF = {
    "NotLearning": "not_learning",
    "SilentMistake": "wrong_mode",
    "Straggler": "straggler",
    "InputBound": "input_bound",
    **dict.fromkeys(("GpuLost", "GpuXid", "GpuThrottled", "GpuMemoryErrors"), "gpu_fault"),
}


@pytest.fixture
def promtool(replay):
    return lambda series, *expected: replay(series, *((q, f"{at}m", each) for q, at, each in expected), interval="1m")


@pytest.mark.parametrize("case", QUIET)
def test_nothing_fires(promtool, case):
    minutes = 400 if case == "healthy" else 80  # past the wait for a first checkpoint, or past any rule's window
    ever = 'count_over_time(ALERTS{alertstate="firing"}[10h])'
    promtool(QUIET[case], (ever, minutes, []), (findings(), minutes, []))


@pytest.mark.parametrize("alert", FIRING)
def test_it_fires_alone_and_on_time(promtool, alert):
    series, early, due, number = FIRING[alert]
    firing = 'count by (alertname, training_rank) (ALERTS{alertstate="firing", severity!="none"})'
    labels = f'{{alertname="Training{alert}"' + (f', training_rank="{number}"}}' if number else "}")
    shown = [listed(FINDING_OF[alert], rank=number or None)] if alert in FINDING_OF else []
    on_dashboard = f"sgn({findings()})", due + 1, shown
    promtool(series, (firing, early, []), (firing, due, [{"labels": labels, "value": 1}]), on_dashboard)


def test_a_finding_is_listed_until_it_passes_and_stays_if_its_run_ends_or_falls_silent(promtool):
    def leak(until=MINUTES):
        name = 'training_speed_finding_step,training_speed_finding_kind="memory_leak"'
        return {name: lambda at: 700 if 2 <= at <= until else None}

    def starved(until):
        name = 'training_run_condition,training_condition_name="cpu_starved"'
        return {name: lambda at: 1 if 1 <= at <= until else None}

    done = {"until": 7, "state": "completed"}
    series = rank(0, "passes") + rank(1, "passes", **leak(6), **starved(6))
    series += rank(0, "passes at the end", **done, **leak(6))
    series += rank(0, "ends", **done) + rank(1, "ends", **done, **leak(), **starved(6))
    series += rank(0, "silent") + rank(1, "silent", until=6, **leak(), **starved(6))
    both = [listed("memory_leak", 700), listed("cpu_starved", 1 + 600 * 4, rank=1)]  # the alert fires in minute 3
    expected = [("passes", 1, []), ("passes", 6, both), ("passes", 8, []), ("passes at the end", 14, [])]
    expected += [("ends", 14, both), ("silent", 14, both)]
    promtool(series, *((findings(run), at, shown) for run, at, shown in expected))


def four(usual, **different):
    """What each of four ranks does in a step: `usual`, unless it is named, as in `rank2={...}`."""
    return [different.get(f"rank{number}", usual) for number in range(4)]


# A step's work is 2 s unless `seconds` says otherwise: a quarter forward, a half backward and a quarter optimizer.
# `waiting` is a wait for peers in the backward pass, and `blocked` one in the forward pass.
INCIDENTS = {  # each rank's step; the phase and the ranks that are to blame
    "slow loader": (four({"waiting": 1}, rank2={"data": 1}), "data", [2]),
    "slow GPU": (four({"waiting": 4}, rank1={"seconds": 6}), "forward", [1]),
    "logging on one rank": (four({"waiting": 1}, rank0={"other": 1}), "other", [0]),
    "two ranks, 17% of a step": ([{"waiting": 0.4}, {"data": 0.4}], "data", [1]),
    "two ranks, 13% of a step": ([{"waiting": 0.3}, {"data": 0.3}], None, []),
    "three slow loaders of four": (four({"data": 1}, rank0={"waiting": 1}), "data", [1, 2, 3]),
    "a slow loader is waited for in forward": ([{"blocked": 1}, {"data": 1}], "data", [1]),
    "most ranks wait in forward": (four({"blocked": 1}, rank3={"waiting": 1}), None, []),
    "a barrier after each step": ([{"other": 1}, {"updating": 1}], None, []),
    "a wait for another rank's checkpoints": ([{"saving": 1}, {"blocked": 1}], None, []),
    "a slow loader and long saves": ([{"waiting": 0.5, "saving": 3}, {"data": 0.5, "saving": 3}], "data", [1]),
    "healthy": (four({"data": 0.1}), None, []),
}


def recorded(records, number, ranks, seconds=2, data=0, other=0, blocked=0, waiting=0, updating=0, saving=0):
    """A rank's record of 18 minutes of such steps."""
    fake = FakeRank(records, rank=number, ranks=ranks)
    while fake.now < fake.run.start + 18 * 60:
        fake.spend(other), fake.fetch(fake.data, data), fake.forward(seconds / 4 + blocked)
        fake.backward(seconds / 2 + waiting), fake.update(seconds / 4 + updating)
        if saving:
            fake.checkpoint(seconds=saving)
        fake.tick()
    return Rank(fake.end().path)


def exported(record):
    """The series that the rank with this record would have sent."""

    def total(phase):
        return lambda at: float(np.interp(60 * at, record.column("time"), record.column(phase))) or None

    series = {f'training_phase_time_seconds_total,training_phase_name="{phase}"': total(phase) for phase in PHASES}
    speed = record.reading.throughput.steps
    return rank(record.number, until=17, training_step_throughput_per_second=lambda at: speed, **series)


@pytest.mark.parametrize("incident", INCIDENTS)
def test_the_report_and_the_alert_blame_the_same_straggler(promtool, tmp_path, incident):
    steps, phase, culprits = INCIDENTS[incident]
    records = [recorded(tmp_path / "records", number, len(steps), **step) for number, step in enumerate(steps)]
    report = report_of(tmp_path / "records")
    found = [each for each in (report["verdict"], *report["findings"]) if each["kind"] == "straggler"]
    assert [(each["phase"], each["rank"] in culprits) for each in found] == [(phase, True)] * bool(culprits)
    alerts = 'ALERTS{alertname="TrainingStraggler", alertstate="firing"}'
    firing = f"count by (training_rank, training_phase_name) ({alerts})"
    blamed = [{"labels": f'{{training_rank="{n}", training_phase_name="{phase}"}}', "value": 1} for n in culprits]
    promtool([series for record in records for series in exported(record)], (firing, 13, blamed))


@pytest.mark.parametrize(("waits", "bound"), [((1, 1), True), ((0.8, 0.8), False), ((1, 0.8), False)])
def test_the_report_and_the_alert_agree_on_whether_a_run_is_input_bound(promtool, tmp_path, waits, bound):
    folder = tmp_path / "records"  # a wait of 1 s is 33% of a step, and one of 0.8 s is under 29%
    records = [recorded(folder, number, 2, data=wait, waiting=max(waits) - wait) for number, wait in enumerate(waits)]
    assert report_of(folder)["verdict"]["kind"] == ("input_bound" if bound else "healthy")
    firing = 'count by (alertname) (ALERTS{alertstate="firing"})'
    expected = [{"labels": '{alertname="TrainingInputBound"}', "value": 1}] * bound
    promtool([series for record in records for series in exported(record)], (firing, 16, expected))


def test_neither_blames_a_rank_for_less_than_a_millisecond_a_step(promtool, tmp_path):
    for number, step in enumerate([{"waiting": 0.0008}, {"data": 0.0008}]):
        FakeRank(tmp_path / "records", rank=number, ranks=2).train(50, seconds=0.0012, **step).end()
    assert report_of(tmp_path / "records")["verdict"]["kind"] == "healthy"
    fast = {"training_step_throughput_per_second": after(0, 500)}
    series = rank(0, **fast, **phases(data=0, forward=9, backward=51))
    series += rank(1, **fast, **phases(data=24, forward=9, backward=27))
    promtool(series, ("ALERTS", 13, []))


def test_the_rule_files_are_current(tmp_path):
    subprocess.run([sys.executable, RULES / "generate.py", tmp_path], check=True)
    for name in FILES:
        assert (RULES / name).read_bytes() == (tmp_path / name).read_bytes(), "run `make rules`"


def test_a_failure_is_seen_though_a_rank_that_is_scraped_directly_is_gone_at_once(promtool):
    series = [
        {**each, "values": " ".join([*each["values"].split()[:11], "stale"])} for each in rank(until=10, state="failed")
    ]
    state = {"labels": 'run:training_state:max{training_run_id="a", training_run_name="job"}', "value": 7}
    failed = {"labels": '{alertname="TrainingFailed"}', "value": 1}
    promtool(series, ("count by (alertname) (ALERTS)", 12, [failed]), ("run:training_state:max", 12, [state]))


@pytest.mark.long
def test_a_failure_that_nobody_restarts_stays_for_twelve_hours(promtool):
    failed = {"labels": '{alertname="TrainingFailed"}', "value": 1}
    firing, expired = "count by (alertname) (ALERTS)", {"labels": '{alertname="TrainingNotRecovered"}', "value": 1}
    promtool(rank(until=10, state="failed"), (firing, 10 + 12 * 60 - 1, [failed]), (firing, 10 + 12 * 60, [expired]))


def test_a_failed_run_stays_failed_when_its_launcher_stops_the_other_ranks(promtool):
    failed, stopped = rank(0, until=10, state="failed"), rank(1, until=13, state="interrupted")
    state = {"labels": 'run:training_state:max{training_run_id="a", training_run_name="job"}', "value": 7}
    ever_less = "min_over_time(run:training_state:max[3h]) < 7"
    promtool(failed + stopped, ("run:training_state:max", 14, [state]), (ever_less, 192, []))


def test_every_alert_is_tested_and_has_a_severity_a_summary_and_links_that_lead_to_it():
    alerts = [rule for group in yaml.safe_load((RULES / "alerts.yml").read_text())["groups"] for rule in group["rules"]]
    alerts = {rule["alert"]: rule for rule in alerts if "alert" in rule}
    tested_apart = "TrainingCrashLoop", "TrainingNotRecovered"
    assert alerts.keys() == {*(f"Training{name}" for name in FIRING), *ALERT_OF.values(), *tested_apart}
    runbook = json.loads((DEPLOY / "grafana" / "dashboards" / "runbook.json").read_text())
    places = {
        each["title"]: f"http://localhost:3000/d/{runbook['uid']}?viewPanel={each['id']}" for each in runbook["panels"]
    }
    assert {name: alert["annotations"]["runbook_url"] for name, alert in alerts.items()} == places
    assert alerts.pop("TrainingNotRecovered")["labels"]["severity"] == "none"
    for name, alert in alerts.items():
        assert alert["labels"] in [{"severity": each, "training_alert": name} for each in ("critical", "warning")]
        assert "rank" in alert["annotations"]["summary"]


def test_a_split_models_figures_are_the_whole_models(promtool):
    """Two stages, each on two ranks. The first counts the samples, and the last has the loss."""
    series = []
    for number, stage in enumerate([0, 0, 1, 1]):
        own = {"training_loss": after(0, 0.5)} if stage else {"training_sample_throughput_per_second": after(0, 48)}
        series += rank(number, until=5, **own)
    wanted = {"samples_per_second:sum": 96, "loss:mean": 0.5}
    promtool(series, *((f"sum(run:training_{name})", 4, [{"labels": "{}", "value": x}]) for name, x in wanted.items()))


def test_every_recording_rule_serves_an_alert_a_dashboard_or_the_docs():
    groups = [group for name in FILES for group in yaml.safe_load((RULES / name).read_text())["groups"]]
    rules = [rule for group in groups for rule in group["rules"]]
    recorded = {rule["record"]: rule["expr"] for rule in rules if "record" in rule}
    pages = *(DEPLOY / "grafana" / "dashboards").iterdir(), DEPLOY.parent / "docs" / "monitoring.md"
    needed = " ".join([*(str(rule) for rule in rules if "alert" in rule), *(page.read_text() for page in pages)])
    while used := [name for name in recorded if name in needed]:
        needed += " ".join(map(recorded.pop, used))
    assert list(recorded) == []
