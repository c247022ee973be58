"""What a rank costs a backend."""

from pathlib import Path

import pytest

from otel_train._internal.schema import catalog, mistakes, phases

pytestmark = pytest.mark.any_release

USERS_OWN = {catalog.SCALAR, catalog.NONFINITE_VALUES}
OF_SPEED = {catalog.SPEED_FINDING_STEP, catalog.RECOMPILATIONS, catalog.MODEL_MEMORY}
RANK = """
    import sys, otel_train
    otel_train.init(rank=int(sys.argv[1]), world_size=1024, run_id="big", step_spans=sys.argv[2])
    for number in otel_train.step_iterator(range(1, 301)):
        otel_train.log(loss=float("nan") if number > 200 else 1.0)
"""


def test_a_rank_with_one_gpu_and_one_group_has_the_series_that_the_docs_say(run_script, receiver, driver):
    run_script(Path(__file__).parents[1] / "support" / "fullest_rank.py", **driver, **receiver.variables)
    seen = receiver.telemetry
    series = {
        # Prometheus has a sum and a count beside the buckets.
        metric: sum(len(p.value.bucket_counts) + 2 if p.kind == "histogram" else 1 for p in seen.points(metric.name))
        for metric in {*catalog.METRICS} - USERS_OWN - OF_SPEED
    }
    absent = [metric for metric, count in series.items() if not count]
    assert [metric.name for metric in absent if metric.kind == "histogram" or metric.name.startswith("hw.")] == []
    assert series[catalog.LEARNING_RATE] == 16
    # Those of a job with several ranks: each phase's work, the second half of the checksum, and five more of the GPU's.
    of_peers = len(phases.IN_STEP) + 1 + 5
    never_seen = len(absent) + of_peers + len(phases.NAMES) - series[catalog.PHASE_TIME]
    more_mistakes = len(mistakes.KINDS) - max(1, series[catalog.MISTAKE_STEP])
    # No leak is looked for while compilation goes on, and a leak's three parts of memory are more than one count.
    of_speed = len(catalog.SPEED_EVENTS) - 1 + 3
    assert sum(series.values()) + never_seen + more_mistakes + of_speed + len(["target_info"]) == 176


@pytest.mark.parametrize(("rank", "setting", "ordinary"), [(128, "auto", 100), (129, "auto", 0), (129, "all", 200)])
def test_in_a_big_job_few_ranks_send_ordinary_steps_and_all_send_metrics_and_anomalies(
    run_script, receiver, rank, setting, ordinary
):
    run_script(RANK, str(rank), setting, **receiver.variables)
    seen = receiver.telemetry
    spans = {span["training.step.number"]: span for span in seen.spans("training.step")}
    held_up = {number for number, span in spans.items() if span["training.step.duration"] >= 0.05}  # by the machine
    assert {number for number, span in spans.items() if not span.failed} - held_up == {
        *range(1, ordinary + 1)
    } - held_up
    assert min(number for number, span in spans.items() if span.failed) == 201
    assert [event["training.step.number"] for event in seen.named("nonfinite")] == [201]
    assert (seen.value("training.steps"), seen.value("training.nonfinite_steps")) == (300, 100)
    assert seen.span("training.run")["training.rank"] == rank


def test_the_packages_own_time_is_exported_and_leaves_out_the_steps(run_script, receiver):
    script = "import time, otel_train\nfor _ in otel_train.step_iterator(range(6)): time.sleep(0.25)"
    run_script(script, **receiver.variables)
    assert 0 < receiver.telemetry.value("training.telemetry.time") < receiver.telemetry.phases["other"]
