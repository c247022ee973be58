from otel_train.core.records import Step
from otel_train.export.thinning import StepThinning


def test_the_first_hundred_steps_get_spans_and_then_one_every_ten_seconds():
    thinning = StepThinning("auto")
    kept = [number for number in range(1, 131) if thinning.wants(Step(end=float(number)))]
    assert kept == [*range(1, 101), 110, 120, 130]


def test_a_run_that_stays_nonfinite_does_not_flood():
    thinning = StepThinning("auto")
    kept = sum(thinning.wants(Step(end=number / 1000, nonfinite=True)) for number in range(100_000))
    assert 600 <= kept <= 100 + 500 + 100 * 5 + 10
