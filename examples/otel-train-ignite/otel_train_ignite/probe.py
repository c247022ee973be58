"""Reports Ignite's engines and checkpoints. The PyTorch hooks add the loss, samples, phases and FLOPs."""

import contextlib
import inspect

import torch

from otel_train.adapter import Fit, FitCallback, FrameworkProbe, checkpoint, evaluation, guarded, log


class IgniteProbe(FrameworkProbe):
    def install(self):
        ignite = self.module
        self.surround(ignite.engine.Engine, "run", self.running)
        self.surround(ignite.handlers.DiskSaver, "_save_func", lambda given: checkpoint(given["path"]))

    def running(self, given):
        engine = given["self"]
        if trains(engine):
            return training(engine, self.module.engine.Events)
        return evaluating(engine) if Fit.current() else contextlib.nullcontext()


def trains(engine):
    """Trainers and evaluators are of one class. A trainer's function uses an optimizer."""
    function = engine._process_function
    if not inspect.isfunction(function):
        return False
    used = inspect.getclosurevars(function)
    return any(issubclass(type(each), torch.optim.Optimizer) for each in {**used.globals, **used.nonlocals}.values())


@contextlib.contextmanager
def evaluating(engine):
    with evaluation():
        yield
    log(engine.state.metrics)


@contextlib.contextmanager
def training(engine, events):
    callback = Callback(Fit("ignite", model=engine))
    # The handlers are removed afterwards, which leaves the engine as the script made it.
    with (
        engine.add_event_handler(events.EPOCH_STARTED, callback.epoch_started),
        engine.add_event_handler(events.ITERATION_STARTED, callback.iteration_started),
        engine.add_event_handler(events.ITERATION_COMPLETED, callback.iteration_completed),
        engine.add_event_handler(events.EPOCH_COMPLETED, callback.epoch_completed),
    ):
        try:
            yield
        except BaseException as error:
            callback.end_fit(error)
            raise
    stopped = engine.should_terminate and iterations_left(engine.state) != 0
    callback.end_fit(reason="requested" if stopped else None)


class Callback(FitCallback):
    def __init__(self, fit):
        self.fit = fit
        self.iterations = self.steps = 0

    @guarded
    def epoch_started(self, engine):
        if self.fit:
            self.fit.enter("epoch")

    @guarded
    def iteration_started(self, engine):
        if self.fit:
            self.fit.begin_step()

    @guarded
    def iteration_completed(self, engine):
        self.iterations += 1
        if not self.fit or not self.fit.has_updated:  # gradients are being accumulated
            return
        self.steps += 1
        if self.steps == 1:
            self.fit.resumed(engine.state.iteration // self.iterations - 1)
        self.fit.end_step()
        if (left := iterations_left(engine.state)) is not None:
            self.fit.plan(steps=left * self.steps // self.iterations)

    @guarded
    def epoch_completed(self, engine):
        if self.fit:
            log(engine.state.metrics, "last")
            self.fit.leave("epoch")


def iterations_left(state):
    """None while the length of an epoch is unknown."""
    total = state.max_iters or (state.epoch_length and state.max_epochs * state.epoch_length)
    return total and total - state.iteration
