"""Who is told what, by a real Alertmanager with the shipped file."""

import json
import re
from datetime import datetime, timezone
from urllib.request import ProxyHandler, Request, build_opener

import pytest
import yaml
from support.monitoring import eventually
from support.rules import RULES

pytestmark = pytest.mark.any_release


def alert(name, run, severity="critical", **more):
    return {"alertname": name, "training_alert": name, "training_run_id": run, "severity": severity, **more}


def test_pages_warnings_and_an_owners_pages_go_apart_and_only_a_recovery_is_announced(stack, webhook):
    def post(*alerts, **times):
        body = json.dumps([{"labels": each, **times} for each in alerts]).encode()
        request = Request(f"{stack.url('ALERTMANAGER_PORT')}/api/v2/alerts", body, {"Content-Type": "application/json"})
        build_opener(ProxyHandler({})).open(request, timeout=30).close()

    def told(status):
        sent = list(webhook.messages)
        return {(path, own["alertname"], own["training_run_id"]) for path, each, own in sent if each == status}

    config = stack.folder / "alertmanager.yml"
    config.write_text(config.read_text().replace("# - {", "- {"))
    stack.start("alertmanager")
    failed, expired = alert("TrainingFailed", "restarted"), alert("TrainingFailed", "expired")
    post(
        *(failed, expired, alert("TrainingGpuXid", "hung"), alert("TrainingStalled", "hung")),
        *(alert("TrainingIdle", "hung", "warning"), alert("TrainingTimedOut", "late", "warning")),
        alert("TrainingNotLearning", "theirs", training_owner="vision"),
        alert("TrainingStalled", "theirs too", training_owner="vision"),
        alert("TrainingIdle", "idle", "warning", training_owner="vision"),
    )
    expected = {
        *(("/pages", "TrainingFailed", "restarted"), ("/pages", "TrainingFailed", "expired")),
        *(("/pages", "TrainingGpuXid", "hung"), ("/pages", "TrainingStalled", "hung")),
        *(("/warnings", "TrainingTimedOut", "late"), ("/warnings", "TrainingIdle", "idle")),
        *(("/vision", "TrainingNotLearning", "theirs"), ("/vision", "TrainingStalled", "theirs too")),
    }
    eventually(lambda: told("firing") >= expected, 30)
    post(alert("TrainingNotRecovered", "expired", "none", training_alert="TrainingFailed"))
    post(expired, endsAt=datetime.now(timezone.utc).isoformat())
    post(alert("TrainingLost", "expired"))  # by the time that this is sent, the end has had its turn
    eventually(lambda: ("/pages", "TrainingLost", "expired") in told("firing"), 30)
    post(failed, endsAt=datetime.now(timezone.utc).isoformat())
    assert eventually(lambda: told("resolved"), 30) == {("/pages", "TrainingFailed", "restarted")}
    assert told("firing") == {*expected, ("/pages", "TrainingLost", "expired")}


def test_no_warning_inhibits_a_critical_alert():
    rules = [rule for group in yaml.safe_load((RULES / "alerts.yml").read_text())["groups"] for rule in group["rules"]]
    alerts = [{"alertname": rule["alert"], **rule["labels"]} for rule in rules if "alert" in rule]

    def severities(matchers):
        found = alerts
        for name, kind, value in (
            each.split(" ", 2) for each in matchers if not each.startswith(("error_type", "training_mistake"))
        ):
            found = [each for each in found if bool(re.fullmatch(value.strip('"'), each[name])) == (kind[0] == "=")]
        assert found, matchers
        return {each["severity"] for each in found}

    for rule in yaml.safe_load((RULES / "alertmanager.yml").read_text())["inhibit_rules"]:
        sources, targets = severities(rule["source_matchers"]), severities(rule["target_matchers"])
        assert "warning" not in sources or "critical" not in targets, rule
