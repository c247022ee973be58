"""Runs the shipped rules under promtool, on what ranks have exported."""

import json
import math
import subprocess
from collections import defaultdict

import yaml
from stack import DEPLOY
from support.fake_job import FakePeer
from support.receiver import Point

from otel_train._internal.schema import catalog
from otel_train._internal.sinks.otel.prometheus import label_of, name_of
from otel_train._internal.sinks.points import common_attributes
from otel_train._internal.sinks.resuming import ResumePoint
from otel_train._internal.sinks.sink import Update

RULES = DEPLOY / "prometheus"
GROUPS = ["training-faults", "training", "training-accounts", "training-incidents", "training-alerts"]
SCRAPE_SECONDS = 5
METRICS = {metric.name: metric for metric in catalog.METRICS}
ALERT_OF = {
    "diverged": "TrainingLossNotFinite",
    "desynchronized": "TrainingDesynchronized",
    "stalled": "TrainingStalled",
    "failed": "TrainingFailed",
    "killed": "TrainingLost",
    "timed_out": "TrainingTimedOut",
    "replicas_differ": "TrainingReplicasDiffer",
    "not_learning": "TrainingNotLearning",
    "stopped_early": "TrainingStoppedEarly",
    "straggler": "TrainingStraggler",
    "gc_bound": "TrainingGcBound",
    "cpu_starved": "TrainingCpuStarved",
}
SHOWN = "alertname, training_run_id, training_rank, host_name, training_phase_name"
FIRING = 'ALERTS{alertstate="firing", severity!="none"}'
EVER_FIRED = f"group by ({SHOWN}) (count_over_time({FIRING}[1d]))"

ALERTED = "straggler", "gc_bound", "cpu_starved", "not_learning", "replicas_differ"


class ExportingPeer(FakePeer):
    """Adds its metrics to `exports` as often as they are scraped, and at its end."""

    def __init__(self, records, exports, at=0, **more):
        super().__init__(records, at=at, **more)
        self.exports, self.gauges.export_interval, self._offset, self._due = exports, SCRAPE_SECONDS, at - self.now, 0
        self.resuming = ResumePoint(self.gauges)
        self.gauges.show_record_folder(self.path.parent)

    def _hand_over(self, figures, end=None):
        self.resuming.write(Update(self.now, intervals=self.run.tally.finished, figures=figures))
        self.resuming.wait(60)
        super()._hand_over(figures, end)
        if end or self.now >= self._due:
            self._due, common = self.now + SCRAPE_SECONDS, common_attributes(self.gauges.identity)
            self.exports += [
                Point(metric.name, metric.unit, metric.kind, value, 0, common | own, self.now + self._offset)
                for metric, value, own in self.gauges.points()
                if value is not None
            ]


def scraped(points, start=None, directly=False):
    """promtool's input. A scrape has each rank's latest export; with no Collector, a series that is gone is stale."""
    start = min(point.time for point in points) if start is None else start
    latest, series = defaultdict(float), defaultdict(dict)

    def place(point):
        slot = math.ceil((point.time - start) / SCRAPE_SECONDS)
        return slot, point.attributes[catalog.RUN_ID], point.attributes[catalog.RANK]

    for point in points:
        latest[place(point)] = max(latest[place(point)], point.time)
    for point in points:
        if point.kind != "histogram" and point.time == latest[place(point)]:
            name = name_of(METRICS[point.name]) + "_total" * (point.kind == "counter")
            own = labels({label_of(key): value for key, value in point.attributes.items()})
            series[name + own][place(point)[0]] = point.value
    return [
        {
            "series": name,
            "values": " ".join([*(str(each.get(n, "_")) for n in range(max(each) + 1)), *["stale"] * directly]),
        }
        for name, each in series.items()
    ]


def labels(values):
    return (
        "{" + ", ".join(f"{name}={json.dumps(str(value))}" for name, value in values.items() if value is not None) + "}"
    )


def page(alert, run="a", rank=None, host=None, phase=None):
    shown = dict(zip(SHOWN.split(", "), (alert, run, rank, host, phase), strict=True))
    return {"labels": labels(shown), "value": 1}


def pages_for(report):
    """The alerts that say what this report's verdict does."""
    verdict = report["verdict"]
    if verdict["kind"] not in ALERT_OF:
        return []
    host = verdict["hosts"][0] if verdict["hosts"] else None
    return [
        page(ALERT_OF[verdict["kind"]], report["id"], n, host, verdict["phase"]) for n in verdict["ranks"] or [None]
    ]


def findings(run="a", by="training_finding, training_rank"):
    """What the Run dashboard lists."""
    panels = json.loads((DEPLOY / "grafana" / "dashboards" / "run.json").read_text())["panels"]
    (query,) = (target["expr"] for each in panels if each["title"] == "Findings" for target in each["targets"])
    return f"max by ({by}) ({query.replace('$run', run).replace('$__range', '1d')})"


def listed(kind, value=1, rank=None):
    return {"labels": labels({"training_finding": kind, "training_rank": rank}), "value": value}


def findings_agree(report, at):
    """An expectation. The ranks can't tell a straggler from a slowdown, so that kind is left out."""
    kind, ranks = report["verdict"]["kind"], report["verdict"]["ranks"] or [None]
    query = f'sgn({findings()}) unless label_replace(vector(1), "training_finding", "slowed_down", "", "")'
    return query, at, [listed(kind, rank=n) for n in ranks] if kind in (*ALERTED, "imbalanced") else []


def with_label_enforced(file, folder, namespace):
    """As the Prometheus Operator's `EnforceNamespaceLabel`. The matcher that it adds holds for every series here."""
    groups = yaml.load(file.read_text(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))["groups"]
    for rule in (rule for group in groups for rule in group["rules"]):
        rule.setdefault("labels", {})["namespace"] = namespace
    (folder / file.name).write_text(json.dumps({"groups": groups}, ensure_ascii=False))
    return folder / file.name


def check(promtool, folder, series, expectations, interval=f"{SCRAPE_SECONDS}s", alerts=(), enforced=None, every=None):
    """Each expectation has a query, the time to ask it at, and the samples that it must give. Rules run `every`."""
    tests = [{"expr": query, "eval_time": at, "exp_samples": samples} for query, at, samples in expectations]
    case = {"interval": interval, "input_series": series, "promql_expr_test": tests, "alert_rule_test": list(alerts)}
    files = [RULES / name for name in ("recording_rules.yml", "alerts.yml")]
    files = [str(with_label_enforced(file, folder, enforced) if enforced else file) for file in files]
    order = {"group_eval_order": GROUPS, "evaluation_interval": every or interval}
    (folder / "test.yml").write_text(json.dumps({"rule_files": files, **order, "tests": [case]}))
    thrifty = {"GOGC": "800", "GOMAXPROCS": "1"}  # or half of its time goes to collecting garbage
    command = [promtool, "test", "rules", folder / "test.yml"]
    result = subprocess.run(command, env=thrifty, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
