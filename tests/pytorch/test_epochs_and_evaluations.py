import contextlib
import copy
import itertools

import pytest
import torch
from support.training import counts, learn, model_and_optimizer, regression, step

import otel_train


@pytest.mark.parametrize("eval_mode", [True, False])
@pytest.mark.parametrize("guard", [torch.no_grad, torch.inference_mode, contextlib.nullcontext])
def test_a_pass_that_is_not_trained_on_is_an_evaluation(finish, guard, eval_mode):
    model, optimizer = model_and_optimizer()
    loader = regression()

    def evaluate():
        model.train(not eval_mode)
        with guard():
            for x, _ in loader:
                model(x)
        model.train()

    evaluate()
    for _ in range(2):
        for batch in loader:
            step(model, optimizer, *batch)
        evaluate()
    seen = finish()
    assert counts(seen) == (6, 20, 2, 3)
    evaluations = seen.spans("training.evaluation")
    assert [span["training.step.number"] for span in evaluations] == [0, 3, 6]
    assert {span.parent for span in evaluations} == {seen.span("training.run").id}
    assert seen.phases["evaluation"] == pytest.approx(sum(span.seconds for span in evaluations), abs=1e-5)


@pytest.mark.parametrize("batches", ["a whole loader", "part of a loader", "one of a stream", "tensors"])
@pytest.mark.parametrize("before_the_step", [True, False])
def test_an_evaluation_in_mid_epoch_sits_in_its_epoch(finish, batches, before_the_step):
    model, optimizer = model_and_optimizer()
    stream = iter(regression(100))
    source = {
        "a whole loader": regression,
        "part of a loader": lambda: itertools.islice(regression(100), 2),
        "one of a stream": lambda: [next(stream)],
        "tensors": lambda: [(torch.randn(7, 8), 0)] * 2,
    }[batches]

    @torch.no_grad()
    def evaluate():
        model.eval()
        for x, _ in source():
            model(x)
        model.train()

    for index, batch in enumerate(regression(24)):
        if before_the_step and index in (2, 4):
            evaluate()
        step(model, optimizer, *batch)
        if not before_the_step and index in (1, 3):
            evaluate()
    seen = finish()
    assert counts(seen) == (6, 24, 1, 2)
    epoch = seen.span("training.epoch").id
    placed = [(span.parent, span["training.step.number"]) for span in seen.spans("training.evaluation")]
    assert placed == [(epoch, 2), (epoch, 4)]


@pytest.mark.parametrize("evaluated", ["in eval mode", "in train mode", "an averaged copy"])
def test_evaluations_with_no_loader_at_all(finish, evaluated):
    model, optimizer = model_and_optimizer()
    target = copy.deepcopy(model).eval() if evaluated == "an averaged copy" else model
    for number in range(1, 16):
        step(model, optimizer)
        if number % 5 == 0:
            target.train(evaluated == "in train mode")
            with torch.no_grad():
                target(torch.randn(50, 8)), target(torch.randn(50, 8))
            model.train()
    assert counts(finish()) == (15, 60, 0, 3)


@pytest.mark.parametrize("with_loader", [True, False])
def test_a_teachers_forward_pass_is_part_of_the_step(finish, with_loader):
    student, optimizer = model_and_optimizer()
    teacher = copy.deepcopy(student).eval()
    for x, _ in regression(24) if with_loader else [(torch.randn(4, 8), 0)] * 6:
        with torch.no_grad():
            target = teacher(x)
        step(student, optimizer, x, target)
    assert counts(finish()) == (6, 24, with_loader, 0)


def test_a_model_trained_in_eval_mode_is_still_training(finish):
    model, optimizer = model_and_optimizer()
    model.eval()
    for batch in regression():
        step(model, optimizer, *batch)
    assert counts(finish()) == (3, 10, 1, 0)


def test_looking_at_the_data_first_is_neither_an_epoch_nor_an_evaluation(finish):
    model, optimizer = model_and_optimizer()
    loader = regression()
    model(next(iter(loader))[0])
    sum(x.mean() for x, _ in loader)
    still_open = iter(loader)
    next(still_open)
    for batch in loader:
        step(model, optimizer, *batch)
    assert counts(finish()) == (3, 10, 1, 0)


def test_a_fresh_iterator_for_each_batch_makes_no_epochs(finish):
    model, optimizer = model_and_optimizer()
    loader = regression()
    for _ in range(5):
        step(model, optimizer, *next(iter(loader)))
    assert counts(finish()) == (5, 20, 0, 0)


def test_batches_fetched_ahead_count_when_they_are_used(finish):
    model, optimizer = model_and_optimizer()
    for _ in range(2):
        batches = iter(regression())
        upcoming = next(batches)
        while upcoming is not None:
            batch, upcoming = upcoming, next(batches, None)
            step(model, optimizer, *batch)
    seen = finish()
    assert seen.step_values("training.samples") == [4, 4, 2] * 2
    assert [epoch["training.steps"] for epoch in seen.spans("training.epoch")] == [3, 3]


def test_batches_that_are_skipped_or_left_are_not_counted(finish):
    model, optimizer = model_and_optimizer()
    for index, batch in enumerate(regression()):
        if index != 1:
            step(model, optimizer, *batch)
    for index, batch in enumerate(regression()):
        if index == 1:
            break
        step(model, optimizer, *batch)
    assert counts(finish()) == (3, 10, 2, 0)


def test_two_passes_over_one_loader_in_step_make_one_epoch(finish):
    model, optimizer = model_and_optimizer()
    loader = regression()
    for (x, _), (other, _) in zip(loader, loader, strict=True):
        step(model, optimizer, (x + other) / 2)
    assert counts(finish()) == (3, 20, 1, 0)


def test_two_loaders_in_step_give_one_epoch_and_the_samples_of_both(finish):
    model, optimizer = model_and_optimizer()
    labelled, unlabelled = regression(12, 4), regression(30, 6)
    for _ in range(2):
        for (x, _), (u, _) in zip(labelled, unlabelled, strict=False):
            learn(optimizer, model(x).mean() + model(u).mean())
    assert counts(finish()) == (6, 60, 2, 0)


def test_a_cached_loader_has_one_epoch_and_all_its_samples(finish):
    model, optimizer = model_and_optimizer()
    for batch in itertools.islice(itertools.cycle(regression()), 9):
        step(model, optimizer, *batch)
    seen = finish()
    assert counts(seen) == (9, 30, 1, 0)
    assert seen.span("training.epoch")["training.steps"] == 3


def test_a_declared_evaluation_is_one_span_even_if_it_trains_a_probe(finish):
    model, optimizer = model_and_optimizer()
    step(model, optimizer)
    with otel_train.evaluation():
        probe, probing = model_and_optimizer()
        for batch in regression():
            step(probe, probing, *batch)
    step(model, optimizer)
    assert counts(finish()) == (2, 8, 0, 1)
