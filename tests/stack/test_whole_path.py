"""Real trainings through the real Collector, Prometheus, Alertmanager and Jaeger."""

import json
import re
import signal
import time
from collections import Counter
from datetime import datetime, timedelta, timezone
from pathlib import Path

import pytest
from stack import DEPLOY
from support.fake_record import command
from support.monitoring import MINUTE, eventually, fetch, query, values
from support.receiver import Receiver

pytestmark = pytest.mark.any_release

RUNS = ["healthy", "nan", "hang", "slow", "killed"]
EXPECTED = {
    "healthy": {},
    "nan": {"TrainingLossNotFinite": {"1"}},
    "hang": {"TrainingStalled": {"1"}},
    "slow": {"TrainingStraggler": {"1"}},
    "killed": {"TrainingLost": {None}},
}
FINDINGS = {"nan": {("compile_bound", None)}, "slow": {("straggler", "1"), ("memory_leak", None)}}
BOARDS = {file.stem: json.loads(file.read_text()) for file in (DEPLOY / "grafana" / "dashboards").glob("*.json")}
COUNTING = """
    import sys, otel_train
    for line in sys.stdin:
        for _ in otel_train.step_iterator(range(int(line)), samples=2):
            pass
        print(flush=True)
"""


def filled(expression, name, run):
    return (
        expression.replace("$run", run)
        .replace("$name", name)
        .replace("$__range", "15m")
        .replace("$by", "training_team")
    )


def panel(board, title):
    (found,) = [each for each in BOARDS[board]["panels"] if each["title"] == title and each["type"] != "timeseries"]
    return found["targets"][0]["expr"]


def options_of(stack, variable, name, run):
    series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", filled(variable["query"], name, run)).groups()
    return json.loads(fetch(f"{stack.url('PROMETHEUS_PORT')}/api/v1/label/{label}/values", **{"match[]": series}))[
        "data"
    ]


def rules_have_run_for(stack, seconds):
    """By Prometheus's own account of each group, however busy the machine is."""
    until, address = datetime.now(timezone.utc) + timedelta(seconds=seconds), stack.url("PROMETHEUS_PORT")

    def latest_evaluations():
        return [group["lastEvaluation"] for group in json.loads(fetch(f"{address}/api/v1/rules"))["data"]["groups"]]

    eventually(lambda: min(map(datetime.fromisoformat, latest_evaluations())) > until)


def test_faults_become_alerts_and_dashboards_and_traces_show_the_runs(stack, webhook, start_script, driver, tmp_path):
    stack.start()
    settings = {
        "PRICE_PER_HOUR": "3600",
        "PEAK_FLOPS": "1M",
        "TOTAL_STEPS": "5000",
        "EXIT_TIMEOUT": "60",
        "STALL_TIMEOUT": "6",
        "TEAM": "vision",
    }
    variables = {
        **stack.variables,
        **{f"OTEL_TRAIN_{name}": value for name, value in settings.items()},
        "OTEL_EXPORTER_OTLP_ENDPOINT": stack.url("HTTP_PORT"),
        "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
        "OTEL_SERVICE_NAME": "training",
        "SLURM_JOB_END_TIME": str(int(time.time()) + 86_400),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    running = start_script(Path(__file__).with_name("trainings.py"), *RUNS, **variables)
    with_gpu = start_script(COUNTING, OTEL_TRAIN_RUN_NAME="gpu", CUDA_VISIBLE_DEVICES="2", **driver, **stack.variables)
    with_gpu.say(5)
    eventually(lambda: all(webhook.of(run).items() >= alerts.items() for run, alerts in EXPECTED.items()), 200)
    eventually(lambda: values(stack, 'run:training_step:max{training_run_name="healthy"} > 60'))
    eventually(lambda: values(stack, "rank:training_straggler:ratio and on () rank:training_work:seconds"))
    ids = {
        labels["training_run_name"]: labels["training_run_id"] for labels, _ in query(stack, "run:training_step:max")
    }

    def headline(title, run, board="run"):
        return values(stack, filled(panel(board, title), run, ids[run]))

    def line(title, run):
        (found,) = (each for each in BOARDS["run"]["panels"] if each["title"] == title)
        return values(stack, filled(found["targets"][0]["expr"], run, ids[run]))

    def findings(run):
        rows = query(stack, filled(panel("run", "Findings"), run, ids[run]))
        return {(each["training_finding"], each.get("training_rank")) for each, _ in rows}

    def standing_are_shown():
        return all(findings(run) >= found for run, found in FINDINGS.items())

    eventually(standing_are_shown)
    for board in BOARDS.values():
        for expression in (target["expr"] for each in board["panels"] for target in each.get("targets", ())):
            assert any(query(stack, filled(expression, *run)) for run in ids.items()), expression
    assert [headline("State", run) for run in RUNS] == [[2], [5], [4], [2], [6]]
    assert line("Device memory", "nan") == [1001]
    weights = 4 * (10 * 8 + 8 + 1)
    assert sorted(line("Memory by part", "slow")) == [0, weights, weights]  # SGD has no state
    assert (0.15 < line("Compiling", "nan")[0] < 1, line("Compiling", "healthy")) == (True, [])
    assert values(stack, 'run:training_loss:mean{training_run_name=~"healthy|nan"}') == [1.5]
    (left,), (rate,) = (
        headline("Time left", "slow"),
        values(stack, 'run:training_steps_per_second:mean{training_run_name="slow"}'),
    )
    assert left == pytest.approx((5000 - headline("Step", "slow")[0]) / rate, rel=0.3)
    slowest = max(
        query(stack, filled(panel("ranks", "Who is slow, and in what"), "", ids["slow"])), key=lambda row: row[1]
    )
    assert (slowest[0]["training_rank"], slowest[0]["training_phase_name"]) == ("1", "data")
    (straggler, *_) = [alert for alert in webhook.alerts if alert["labels"]["alertname"] == "TrainingStraggler"]
    assert re.fullmatch(
        r"Run slow \(\w+\) of vision, rank 1 on \S+: is slower than the other ranks in phase data, by \S+ of a step",
        straggler["annotations"]["summary"],
    )
    assert {"TrainingGpuThrottled", "TrainingGpuMemoryErrors"} <= eventually(lambda: webhook.of("gpu")).keys()

    waits = query(stack, filled(panel("ranks", "Who waits for whom"), "hang", ids["hang"]))
    assert {(each["activity"], each.get("training_rank"), count) for each, count in waits} == {
        ("stalled", "1", 1),
        ("waiting", None, 1),
    }

    steps = running.outcome().said["healthy"]
    eventually(lambda: headline("State", "healthy") == [1])
    rules_have_run_for(stack, 5 * MINUTE)  # long enough for a finished run to be taken for a lost or stalled one
    early = {"TrainingStoppedEarly": {None}}  # all that end do so well short of their 5,000 steps
    assert {run: webhook.of(run) for run in RUNS} == {
        run: alerts if run == "killed" else alerts | early for run, alerts in EXPECTED.items()
    }

    assert standing_are_shown()  # as the runs ended
    in_fleet = query(stack, filled(panel("fleet", "Findings"), ".*", ""))
    named = {(each["training_run_name"], each["training_finding"]) for each, _ in in_fleet}
    assert named == {(run, kind) for run in ids for kind, _ in findings(run)}
    assert [run for run in RUNS if findings(run)] == list(FINDINGS)

    for variable in (
        each for board in BOARDS.values() for each in board["templating"]["list"] if each["type"] == "query"
    ):
        wanted = {"name": "healthy", "run": ids["healthy"], "service": "training"}[variable["name"]]
        assert wanted in options_of(stack, variable, "healthy", ids["healthy"])
    assert [headline(title, "healthy") for title in ("Step", "Progress", "Time left")] == [[steps], [steps / 5000], []]
    own = '{training_run_name="healthy"}'
    assert values(stack, f"sum(training_samples_total{own})") == [steps * 2 * 4]
    assert headline("Cost", "healthy") == pytest.approx(values(stack, f"sum(training_run_elapsed_time_seconds{own})"))
    (rate,) = values(stack, f"last_over_time(run:training_steps_per_second:mean{own}[15m])")
    assert headline("MFU", "healthy") == [pytest.approx(rate * 4 * 3 * 6 * 8 / 1e6)]

    logs = {name: (stack.folder / f"{name}.log").read_text() for name in ("collector", "prometheus", "jaeger")}
    assert ("\terror\t" in logs["collector"], "Evaluating rule failed" in logs["prometheus"]) == (False, False)
    assert "no progress for" in logs["jaeger"]  # the stall's event

    tags = json.dumps({"training.run.id": ids["healthy"], "training.rank": "0"})
    (trace,) = json.loads(fetch(f"{stack.url('JAEGER_PORT')}/api/traces", service="training", tags=tags))["data"]
    names = {span["spanID"]: span["operationName"] for span in trace["spans"]}
    tree = Counter(
        (names[ref["spanID"]], span["operationName"]) for span in trace["spans"] for ref in span["references"]
    )
    assert tree.pop(("training.epoch", "training.step")) >= min(steps, 100)
    assert tree == {("training.run", f"training.{name}"): steps // 10 for name in ("epoch", "evaluation", "checkpoint")}


def test_a_collector_restart_loses_no_counts_and_none_of_its_queue(stack, webhook, start_script):
    backend = Receiver("http/protobuf")
    backend.become("down")
    stack.backend = backend.variables["OTEL_EXPORTER_OTLP_ENDPOINT"]
    stack.start("collector", "alertmanager", "prometheus")
    variables = {"OTEL_BSP_SCHEDULE_DELAY": "100", "OTEL_BLRP_SCHEDULE_DELAY": "100", "OTEL_TRAIN_STALL_TIMEOUT": "1h"}
    running = start_script(COUNTING, OTEL_TRAIN_EXIT_TIMEOUT="60", **variables, **stack.variables)
    running.say(10), running.read_line()
    eventually(lambda: values(stack, 'sum({__name__=~"otelcol_receiver_accepted_(spans|log_records).*"})') == [11])
    stack.stop("collector", by=signal.SIGKILL)
    running.say(500), running.read_line()
    eventually(lambda: webhook.of(None) == {"TrainingCollectorDown": {None}})
    rules_have_run_for(stack, 4 * MINUTE)  # long enough for the run to look lost
    stack.start("collector")
    backend.become("up")
    running.say(7), running.read_line()
    running.outcome()
    eventually(lambda: values(stack, "run:training_state:max") == [1])
    assert (values(stack, "training_steps_total"), values(stack, "sum(training_samples_total)")) == ([517], [1034])
    backend.wait_for(
        lambda seen: {*range(1, 11)} <= {*seen.step_values("training.step.number")} and seen.named("run.start")
    )
    assert webhook.of("train") == {}
    backend.stop()


def test_a_replay_reaches_prometheus_and_the_backend(stack, start_script, monkeypatch, tmp_path):
    backend = Receiver("http/protobuf")
    stack.backend = backend.variables["OTEL_EXPORTER_OTLP_ENDPOINT"]
    running = start_script(COUNTING, instrumented=False)
    running.say(12), running.read_line(), running.outcome()
    stack.start("collector", "alertmanager", "prometheus")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", stack.url("GRPC_PORT"))
    command("replay", "--dir", tmp_path / ".otel-train")
    backend.wait_for(lambda seen: len(seen.spans("training.step")) == 12 and seen.named("run.end"))
    assert eventually(lambda: values(stack, "training_samples_total")) == [24]
    backend.stop()
