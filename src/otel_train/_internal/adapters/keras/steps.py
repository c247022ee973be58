"""A model's `train_function` as steps, each with its own loss. Keras gives its callbacks only the epoch's mean."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras

from otel_train._internal.core.pending import Pending, Value, is_ready, value_of
from otel_train._internal.hooks import failures
from otel_train._internal.hooks.model_size import count_parameters
from otel_train._internal.readers import read
from otel_train._internal.runtime import NonFiniteError
from otel_train.adapter import Fit

_LOSS, _ROWS = "otel_train/loss", "otel_train/rows"
_TRACES = ("graph", "_trace")  # where TensorFlow and JAX keep what a tensor is being traced into
_END_OF_DATA = ("StopIteration", "OutOfRangeError")


class EpochMean:
    """Keras's running mean of the loss. Once it is not finite it stays so, until the next epoch."""

    finite = True


class KerasFit(Fit):
    epoch_mean: EpochMean | None = None
    steps_left: int | None = None  # in the epoch
    params: object = None  # the one object that Keras gives all its callbacks

    def set_loss(self, loss: Value | None, mean: Value | None) -> None:
        """`mean` is the epoch's so far, for where `loss` is missing or is only that of the last of several steps."""
        self._loss = loss if mean is None else _FirstBadLoss(loss, mean, self.epoch_mean or EpochMean())


class _OneBatch(KerasFit):
    """A call of `train_on_batch`."""

    _may_begin_run = False


class _FirstBadLoss(Pending):
    """The step's own loss, or the epoch's mean if this step is the first to make that NaN or infinite."""

    def __init__(self, own: Value | None, mean: Value, epoch: EpochMean) -> None:
        self._own, self._mean, self._epoch = own, mean, epoch

    def poll(self) -> bool:
        if not self.ready and is_ready(self._own) and is_ready(self._mean):
            mean = value_of(self._mean)
            first = mean is not None and not math.isfinite(mean) and self._epoch.finite
            if first:
                self._epoch.finite = False
            self.value, self.ready = mean if first else value_of(self._own), True
        return self.ready


@contextlib.contextmanager
def with_own_loss(model: Any) -> Iterator[None]:
    """While Keras builds a `train_function` to be traced, the model's step also returns its batch's loss and size."""
    backend = keras.backend.backend()
    replicated = backend == "tensorflow" and model.distribute_strategy.num_replicas_in_sync > 1
    if backend == "torch" or replicated or "train_step" in vars(model):
        yield
        return
    vars(model)["train_step"] = _returning_loss(model, model.train_step, backend)
    try:
        yield
    finally:
        del vars(model)["train_step"]


def _loss_means(model: Any) -> list[Any]:
    return [each for each in model.metrics if type(each) is keras.metrics.Mean and each.name == "loss"]


def _call_collecting_losses(
    means: list[Any], function: Callable[..., Any], args: tuple[Any, ...]
) -> tuple[Any, list[Any]]:
    """The function's result, and the scalar losses that it added to those `Mean` metrics."""
    losses: list[Any] = []
    for mean in means:
        vars(mean)["update_state"] = functools.partial(_collecting, losses, mean)
    try:
        return function(*args), [loss for loss in losses if getattr(loss, "shape", None) == ()]
    except BaseException as error:
        failures.passing(error)
        raise
    finally:
        for mean in means:
            del vars(mean)["update_state"]


def _returning_loss(model: Any, train_step: Callable[..., Any], backend: str) -> Callable[..., Any]:
    means = _loss_means(model)

    @functools.wraps(train_step)
    def step(*args: Any) -> Any:
        result, losses = _call_collecting_losses(means, train_step, args)
        logs = result[0] if backend == "jax" else result
        if not isinstance(logs, dict):
            return result
        try:
            logs = {**logs, **_own_figures(losses, args[-1], model.steps_per_execution == 1)}
        except Exception:  # data of a kind or shape that can't be looked into
            return result
        return (logs, *result[1:]) if backend == "jax" else logs

    return step


def _own_figures(losses: list[Any], data: Any, with_rows: bool) -> dict[str, Any]:
    first, figures = next(each for each in keras.tree.flatten(data) if each is not None), {}
    # A tensor from an inner `tf.function`, branch or gradient can't be returned from this one.
    if len(losses) == 1 and all(getattr(losses[0], name, None) is getattr(first, name, None) for name in _TRACES):
        figures[_LOSS] = losses[0]
    if with_rows and keras.ops.is_tensor(first) and len(first.shape):
        figures[_ROWS] = keras.ops.shape(first)[0]
    return figures


def _collecting(losses: list[Any], mean: Any, values: Any, *args: Any, **kwargs: Any) -> Any:
    losses.append(values)
    return type(mean).update_state(mean, values, *args, **kwargs)


class TrainFunction:
    """Wraps a model's `train_function`, and removes from its result what `with_own_loss` added."""

    def __init__(self, model: Any, is_on: Callable[[], bool]) -> None:
        self.__wrapped__, self._model, self._is_on = model.train_function, model, is_on
        eager_torch = keras.backend.backend() == "torch" and (model.run_eagerly or not model.jit_compile)
        self._means = _loss_means(model) if eager_torch else []

    @functools.cached_property
    def _parameters(self) -> tuple[int, int | None] | None:
        return count_parameters(self._model)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)

    def __call__(self, *args: Any) -> Any:
        fit = Fit.current()
        alone = not isinstance(fit, KerasFit) and self._is_on()
        if alone:
            fit = _OneBatch("keras", parameters=self._parameters)
        if not isinstance(fit, KerasFit):
            return self._run(args)[0]
        fit.begin_step()
        try:
            result, loss, rows, mean = self._run(args)
            count = self._model.steps_per_execution
            fit.set_loss(loss, read(mean) if loss is None or count > 1 else None)
            if alone:
                count = 1
            elif fit.steps_left is not None:
                count = max(1, min(count, fit.steps_left))
                fit.steps_left -= count
            fit.end_step(samples=rows, count=count)
        except BaseException as error:
            if not isinstance(error, NonFiniteError):
                fit.drop_step(None if type(error).__name__ in _END_OF_DATA else error)
            failures.passing(error)
            raise
        finally:
            if alone:
                fit.end()
        return result

    def _run(self, args: tuple[Any, ...]) -> tuple[Any, Value | None, Any, Any]:
        """The original result, the last step's loss and samples, and the epoch's mean loss."""
        result, losses = _call_collecting_losses(self._means, self.__wrapped__, args)
        logs = result[0] if isinstance(result, tuple) and result else result
        logs = logs if isinstance(logs, dict) else {}
        loss = logs.pop(_LOSS, losses[-1] if 0 < len(losses) <= self._model.steps_per_execution else None)
        return result, read(loss), logs.pop(_ROWS, None), logs.get("loss")
