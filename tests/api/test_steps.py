import asyncio
import inspect
import math
import threading
import time
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pytest

import otel_train


def test_traced_step_counts_calls_with_their_samples_tokens_and_loss(finish):
    @otel_train.traced_step(samples=lambda batch, scale=1: len(batch), tokens=10)
    def train(batch, scale=1):
        return sum(batch) * scale

    assert [train([1.0, 2.0]), train(batch=[4.0], scale=2)] == [3.0, 8.0]
    seen = finish()
    assert seen.step_values("training.step.number") == [1, 2]
    assert seen.step_values("training.loss") == [3.0, 8.0]
    assert [seen.value(f"training.{name}") for name in ("steps", "samples", "tokens", "loss")] == [2, 3, 20, 8.0]


@pytest.mark.parametrize(
    ("result", "loss"),
    [
        (2, 2.0),
        (np.float32(0.5), 0.5),
        ({"loss": 0.5, "accuracy": 0.9}, 0.5),
        (({"weights": np.ones(3)}, np.float32(0.5), np.ones(3), 17), 0.5),
        (namedtuple("Result", "accuracy loss")(0.9, 0.5), 0.5),
        (SimpleNamespace(loss=0.5), 0.5),
        ((0.5, 0.9), None),
        ({"accuracy": 0.9}, None),
        ("0.5", None),
        (True, None),
        (None, None),
    ],
)
def test_the_loss_is_taken_from_the_result_only_where_it_is_plain(finish, result, loss):
    assert otel_train.traced_step(lambda: result)() is result
    assert finish().value("training.loss") == loss


def test_traced_step_keeps_the_signature_and_works_on_methods_and_coroutines(finish):
    class Trainer:
        @otel_train.traced_step(samples=lambda self, batch: len(batch))
        def step(self, batch: list) -> float:
            """One step."""
            return 1.0

        @otel_train.traced_step
        @staticmethod
        def static():
            return 2.0

        @otel_train.traced_step
        async def asynchronous(self):
            await asyncio.sleep(0.01)
            return 3.0

    async def two_at_once():
        return await asyncio.gather(trainer.asynchronous(), trainer.asynchronous())

    trainer = Trainer()
    assert str(inspect.signature(trainer.step)) == "(batch: list) -> float"
    assert (trainer.step.__name__, trainer.step.__doc__) == ("step", "One step.")
    assert inspect.iscoroutinefunction(trainer.asynchronous)
    assert [trainer.step([1, 2]), trainer.static(), asyncio.run(two_at_once())] == [1.0, 2.0, [3.0, 3.0]]
    assert finish().step_values("training.loss") == [1.0, 2.0, 3.0, 3.0]


def test_a_step_that_raises_gets_an_error_span_and_is_not_counted(finish):
    error = KeyError("a secret")

    @otel_train.traced_step
    def train(fail):
        if fail:
            raise error

    train(False)
    with pytest.raises(KeyError) as raised:
        train(True)
    train(False)
    seen = finish()
    assert raised.value is error
    assert [span.failed for span in seen.spans("training.step")] == [False, True, False]
    assert seen.step_values("error.type") == [None, "KeyError", None]
    assert seen.value("training.steps") == 2


def test_step_and_begin_end_mark_steps(finish):
    with otel_train.step(samples=32, tokens=4096):
        otel_train.log(loss=1.0)
    otel_train.step_begin(samples=8)
    otel_train.step_end(loss=2.0, tokens=4)
    with otel_train.step():
        pass
    otel_train.log(loss=3.0)
    seen = finish()
    assert seen.step_values("training.loss") == [1.0, 2.0, 3.0]
    assert (seen.value("training.samples"), seen.value("training.tokens")) == (40, 4100)


def test_step_iterator_books_the_wait_as_data_and_keeps_the_length(finish):
    def slow():
        for size in (2, 3):
            time.sleep(0.02)
            yield [0] * size

    assert len(otel_train.step_iterator(range(7))) == 7
    assert [len(batch) for batch in otel_train.step_iterator(slow(), samples=len)] == [2, 3]
    seen = finish()
    assert (seen.value("training.steps"), seen.value("training.samples")) == (2, 5)
    assert seen.phases["data"] >= 0.04


@pytest.mark.parametrize(("break_first", "steps"), [(True, 3), (False, 4)])
def test_a_break_counts_its_step_only_after_the_work(finish, break_first, steps):
    for number in otel_train.step_iterator(range(10)):
        if break_first and number == 3:
            break
        otel_train.log(loss=1.0)
        if number == 3:
            break
    seen = finish()
    assert seen.value("training.steps") == len(seen.spans("training.step")) == steps


def test_step_iterator_driven_by_next_counts_its_last_step_too(finish):
    batches = otel_train.step_iterator([1, 2, 3, 4], samples=2)
    for _ in range(3):
        otel_train.log(loss=next(batches))
    seen = finish()
    assert (seen.step_values("training.loss"), seen.value("training.samples")) == ([1, 2, 3], 6)


def test_steps_inside_a_step_are_its_parts(finish):
    part = otel_train.traced_step(lambda: 0.25, samples=2)
    for _ in otel_train.step_iterator(range(3)):
        part(), part()
    seen = finish()
    assert seen.step_values("training.loss") == [0.5] * 3
    assert seen.value("training.samples") == 12


def test_steps_in_other_threads_count(finish):
    train = otel_train.traced_step(lambda: 1.0)
    for _ in range(3):
        thread = threading.Thread(target=train)
        thread.start()
        thread.join()
    assert finish().value("training.steps") == 3


def test_misuse_warns_once_and_counts_nothing_wrong(finish, capsys):
    for _ in range(3):
        otel_train.step_end()
        otel_train.step_begin()
        otel_train.step_begin(samples=-1, tokens=lambda: 1 / 0)
        otel_train.step_end(loss="low")
    warnings = capsys.readouterr().err.splitlines()
    causes = ["no step_begin", "twice", "samples must be", "ZeroDivisionError", "skips a loss"]
    assert all(cause in line for cause, line in zip(causes, warnings, strict=True))
    seen = finish()
    assert [seen.value(f"training.{name}") for name in ("steps", "samples", "tokens", "loss")] == [3, None, None, None]


def test_late_steps_are_thinned_but_counted_and_bad_ones_keep_their_spans(finish):
    for number in range(1, 3001):
        with otel_train.step():
            otel_train.log(loss=math.nan if number in (2000, 3000) else 1.0)
            if number == 2500:
                time.sleep(0.3)
    seen = finish()
    spans = {span["training.step.number"]: span for span in seen.spans("training.step")}
    assert {*range(1, 101), 2000, 2500, 3000} <= set(spans)
    assert len(spans) < 150
    assert [number for number, span in spans.items() if span.failed] == [2000, 3000]
    assert [seen.value(f"training.{name}") for name in ("steps", "nonfinite_steps", "loss")] == [3000, 2, None]


def test_a_long_run_goes_on_in_linked_traces(finish):
    otel_train.init(step_spans="all")
    with otel_train.epoch():
        for _ in otel_train.step_iterator(range(6000)):
            time.sleep(0.0005)
    seen = finish()
    run, part = seen.span("training.run"), seen.span("training.run.part")
    traces = [span.trace for span in seen.all_spans]
    assert (part.links, part.parent, set(traces)) == ([run.id], "", {run.trace, part.trace})
    assert traces.count(run.trace) <= 5000
    assert seen.spans("training.step")[-1].parent == part.id


def test_step_spans_can_be_turned_off(finish):
    otel_train.init(step_spans="none")
    otel_train.traced_step(lambda: 1.0)()
    seen = finish()
    assert ([span.name for span in seen.all_spans], seen.value("training.steps")) == (["training.run"], 1)
