"""The planned total, as the script's own schedules and progress bars give it."""

import functools
import io

import pytest
import torch
from support.training import model_and_optimizer, regression, step
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Sampler
from tqdm import tqdm, trange

import otel_train
from otel_train._internal.runtime import runs

bar = functools.partial(tqdm, file=io.StringIO())


class Stop(Exception):
    pass


@pytest.fixture
def train():
    """One step, with a model made at the first call. Ends the loop after step `train.stop`."""

    def one_step(batch=(None,)):
        step(one_step.model, one_step.optimizer, batch[0])
        one_step.steps += 1
        if one_step.steps == one_step.stop:
            raise Stop

    one_step.model, one_step.optimizer = model_and_optimizer()
    one_step.steps, one_step.stop = 0, None
    return one_step


def cut_short(finish):
    """A run that completed there would prove its plan wrong."""
    runs.finish(Stop())
    return finish()


def planned(seen):
    return seen.value("training.run.planned_steps"), seen.info.get("training.source.planned_steps")


def warm_up_then_cosine(optimizer):
    parts = lr_scheduler.LinearLR(optimizer, total_iters=5), lr_scheduler.CosineAnnealingLR(optimizer, 95)
    return lr_scheduler.SequentialLR(optimizer, list(parts), [5])


def by_closure(optimizer, total_steps=100, warmup_steps=5):
    return lr_scheduler.LambdaLR(optimizer, lambda at: min(at / warmup_steps, 1 - at / total_steps))


def from_transformers(name):
    import transformers

    return functools.partial(transformers.get_scheduler, name, num_warmup_steps=5, num_training_steps=100)


@pytest.mark.parametrize(
    ("schedule", "total"),
    [
        (lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, epochs=4, steps_per_epoch=25), 100),
        (lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 100), 100),
        (lambda optimizer: lr_scheduler.PolynomialLR(optimizer, 100), 100),
        (lambda optimizer: lr_scheduler.LinearLR(optimizer, 1.0, 0.0, 100), 100),
        (lambda optimizer: lr_scheduler.ChainedScheduler([lr_scheduler.PolynomialLR(optimizer, 100)]), 100),
        (warm_up_then_cosine, 100),
        (by_closure, 100),
        (lambda optimizer: from_transformers("cosine")(optimizer), 100),
        (lambda optimizer: from_transformers("constant_with_warmup")(optimizer), None),
        (lambda optimizer: lr_scheduler.LinearLR(optimizer, total_iters=100), None),
        (lambda optimizer: lr_scheduler.StepLR(optimizer, 100), None),
        (lambda optimizer: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 100), None),
        (lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 7), None),  # the run goes past it
    ],
)
def test_a_schedule_with_an_end_gives_the_total(finish, train, schedule, total):
    scheduler = schedule(train.optimizer)
    for _ in range(8):
        train()
        scheduler.step()
    assert planned(cut_short(finish)) == (total, total and "lr_schedule")


def schedule_by_epoch(train):
    scheduler = lr_scheduler.CosineAnnealingLR(train.optimizer, 4)
    for _ in range(4):
        for batch in regression(40):
            train(batch)
        scheduler.step()


def schedule_moved_for_each_process(train):
    scheduler = lr_scheduler.CosineAnnealingLR(train.optimizer, 80)
    while True:
        train()
        scheduler.step()
        scheduler.step()


def bar_around_steps(train):
    for _ in trange(40, disable=True):
        train()


def bar_around_epochs(train):
    for _ in bar(range(4)):
        for batch in regression(40):
            train(batch)
        with torch.no_grad():
            for x, _ in bar(regression()):
                train.model(x)


def bars_around_both(train):
    for _ in bar(range(4)):
        for _ in bar(range(10)):
            train()


def bar_around_micro_batches(train):
    for number in bar(range(120)):
        train() if number % 3 == 2 else train.model(torch.randn(4, 8)).sum().backward()


def bar_by_hand(train, early=False, **options):
    progress = bar(range(40), **options) if options else bar(total=40)
    for _ in range(4):
        for batch in regression(40):
            progress.update(int(early))
            train(batch)
            progress.update(int(not early))


def bar_beside_a_shorter_schedule(train):
    scheduler = lr_scheduler.CosineAnnealingLR(train.optimizer, 30)
    for _ in otel_train.step_iterator(bar(range(40))):
        train()
        scheduler.step()


@pytest.mark.parametrize("stop", [6, 25])
@pytest.mark.parametrize(
    "loop",
    [
        schedule_by_epoch,
        schedule_moved_for_each_process,
        bar_around_steps,
        bar_around_epochs,
        bars_around_both,
        bar_around_micro_batches,
        bar_by_hand,
        functools.partial(bar_by_hand, disable=True),
        functools.partial(bar_by_hand, early=True),
        bar_beside_a_shorter_schedule,
    ],
)
def test_forty_steps_are_foreseen_however_the_script_counts_them(finish, capsys, train, loop, stop):
    train.stop = stop
    with pytest.raises(Stop):
        loop(train)
    seen = cut_short(finish)
    assert planned(seen)[0] == 40
    assert "device-hours to step 40" in capsys.readouterr().err


@pytest.mark.parametrize("stop", [5, 15])
@pytest.mark.parametrize("wrap", [bar, lambda loader: bar(enumerate(loader), total=len(loader)), iter])
def test_a_bar_around_one_epoch_is_no_total_and_the_time_left_in_the_epoch_is_given(finish, live, train, wrap, stop):
    for _ in range(4):
        for _ in wrap(regression(40)):
            train()
            if train.steps == stop:
                figures = live()
    assert figures.planned_steps is None
    left = 10 - figures.steps % 10
    assert left - 1.001 <= figures.epoch_remaining_time * figures.overall.steps <= left + 0.001
    assert planned(finish()) == (None, None)


def test_bars_that_come_one_after_another_are_no_total(finish, train):
    for _ in range(2):
        for _ in bar(range(10)):
            train()
    assert planned(finish()) == (None, None)


def test_a_bar_around_a_sweep_is_not_a_bar_around_epochs(finish):
    for _ in bar(range(3)):
        model, optimizer = model_and_optimizer()
        for _ in bar(range(10)):
            step(model, optimizer)
    assert [run.value("training.run.planned_steps") for run in finish().runs()] == [10, 10, 10]


def test_an_inferred_plan_is_withdrawn_when_the_run_completes_short_of_it(finish, live, capsys, train):
    scheduler = lr_scheduler.CosineAnnealingLR(train.optimizer, 24)
    for _ in range(12):
        train()
        scheduler.step()
    assert (live().planned_steps, live().withdrawn) == (24, {})
    seen = finish().newest()
    assert planned(seen) == (None, None)
    assert seen.info["training.withdrawn.planned_steps"] == "the run completed before them"
    assert "withdrawn   planned steps: the run completed before them" in capsys.readouterr().err


def test_a_plan_is_withdrawn_when_the_run_goes_past_it(finish, train, monkeypatch):
    monkeypatch.setenv("OTEL_TRAIN_TOTAL_STEPS", "3")
    for _ in range(4):
        train()
    seen = finish().newest()
    assert (planned(seen), seen.info["training.withdrawn.planned_steps"]) == ((None, None), "the run went past them")


def test_the_setting_overrides(finish, train, monkeypatch):
    monkeypatch.setenv("OTEL_TRAIN_TOTAL_STEPS", "1k")
    bar_around_steps(train)
    assert planned(finish()) == (1000, "total_steps")


@pytest.mark.parametrize(("every", "position", "end"), [("step", 100, 200), ("epoch", 10, 20)])
def test_a_restored_schedule_gives_the_step_number_where_the_optimizer_has_none(finish, train, every, position, end):
    scheduler = lr_scheduler.CosineAnnealingLR(train.optimizer, end)
    scheduler.load_state_dict({**scheduler.state_dict(), "last_epoch": position})
    for _, batch in zip(range(3), regression(40), strict=False):
        train(batch)
        if every == "step":
            scheduler.step()
    seen = cut_short(finish)
    assert seen.step_values("training.step.number") == [101, 102, 103]
    assert (planned(seen), seen.info["training.source.start_step"]) == ((200, "lr_schedule"), "lr_schedule")


def test_a_samplers_own_length_is_never_asked_for(finish, train):
    class Batches(Sampler):
        def __iter__(self):
            return iter([[0], [1], [2]])

        def __len__(self):
            asked.append(True)
            return 3

    asked = []
    for batch in DataLoader(torch.randn(3, 1, 8), batch_sampler=Batches()):
        train(batch)
    assert (finish().value("training.steps"), asked) == (3, [])


def test_bars_count_and_close_as_without_us(instrumented):
    def use():
        with bar(total=10) as by_hand:
            by_hand.update(3)
            by_hand.update(n=0.5)
        looped = bar("abcd")
        return by_hand.n, next(iter(looped)), looped.disable, list(bar(iter("ab"))), len(bar("abc"))

    with_us = use()
    instrumented.uninstrument()
    assert with_us == use()
