from otel_train._internal.core.intervals import Step
from otel_train._internal.sinks.thinning import StepThinning, is_quiet


def test_the_first_hundred_steps_get_spans_and_then_one_every_ten_seconds():
    thinning = StepThinning("auto")
    kept = [number for number in range(1, 131) if thinning.wants(Step(end=float(number)))]
    assert kept == [*range(1, 101), 110, 120, 130]


def test_a_run_that_stays_nonfinite_does_not_flood():
    thinning = StepThinning("auto")
    kept = sum(thinning.wants(Step(end=number / 1000, nonfinite=True)) for number in range(100_000))
    assert 600 <= kept <= 100 + 500 + 100 * 5 + 10


def test_at_most_eight_ranks_send_ordinary_steps_and_the_first_is_one():
    def talking(world_size):
        return [rank for rank in range(world_size) if not is_quiet(rank, world_size)]

    assert talking(8) == list(range(8))
    assert talking(16_000) == list(range(0, 16_000, 2000))
    assert all(0 in talking(size) and len(talking(size)) <= 8 for size in range(1, 200))


def test_a_quiet_rank_sends_ten_bad_steps_and_then_one_a_minute():
    thinning = StepThinning("auto", quiet=True)
    kept = [number for number in range(1, 3700) if thinning.wants(Step(end=float(number), nonfinite=number > 100))]
    assert (kept[:10], len(kept)) == (list(range(101, 111)), 10 + 59)
