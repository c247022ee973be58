"""What real ranks export in an incident, replayed through the rules: the alert names the report's culprit."""

import json
from pathlib import Path

import pytest
from support.incident_job import Plan, right_verdict
from support.rules import SHOWN, pages_for, scraped

pytestmark = pytest.mark.long

LAUNCHER = Path(__file__).parents[1] / "support" / "incident_launcher.py"
CRITICAL = 'ALERTS{alertstate="firing", severity="critical"}'  # other tests' load may rightly cause a warning
INCIDENTS = [
    ("hang", "ddp", [2], "backward"),
    ("hang", "fsdp", [0], "data"),
    ("hang_in_setup", "ddp", [1], None),
    ("hang_after_loop", "ddp", [0], None),
    ("freeze", "fsdp", [1], None),
    ("hold_gil", "ddp", [2], None),
    ("run_out", "ddp", [1], None),
    ("extra_barrier", "ddp", [2], None),
    ("leave", "ddp", [1], None),
    ("kill", "ddp", [0], None),
    ("segfault", "fsdp", [2], None),
    ("raise", "ddp", [1], "forward"),
    ("raise_in_setup", "ddp", [2], None),
    ("nan", "ddp", [1], None),
    ("long_save", "ddp", [], None),
    ("long_evaluation", "fsdp", [], None),
]


@pytest.mark.parametrize("receiver", ["http/protobuf"], indirect=True)
def test_the_alert_and_the_report_name_the_same_culprit(start_script, receiver, replay):
    usual = {"steps": 20, "pause": 35, "lasts": 50, "work": 0.05}  # a rank must have exported before it freezes
    plans = [Plan(fault, 3, *rest, name=f"{fault} {rest[0]}", **usual) for fault, *rest in INCIDENTS]
    variables = {"OTEL_METRIC_EXPORT_INTERVAL": "15000", "OTEL_TRAIN_EXIT_TIMEOUT": "20", **receiver.variables}
    launcher = start_script(LAUNCHER, PYTHONPATH=str(LAUNCHER.parents[1]), **variables)
    launcher.say(json.dumps([plan._asdict() for plan in plans]))
    reports = [outcome["report"] for outcome in json.loads(launcher.read_line())]
    for plan, report in zip(plans, reports, strict=True):
        if plan.culprits:
            assert {key: report["verdict"][key] for key in right_verdict(plan)} == right_verdict(plan), plan
    expected = [
        page for plan, report in zip(plans, reports, strict=True) if plan.culprits for page in pages_for(report)
    ]
    ever = f"group by ({SHOWN}) (count_over_time({CRITICAL}[1h]))"
    replay(scraped(receiver.telemetry.all_points), (ever, "5m", expected))
