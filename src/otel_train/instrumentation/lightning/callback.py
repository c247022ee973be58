"""The callback for Lightning's trainer."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import sys
from collections.abc import Mapping
from typing import Any

from otel_train._internal.adapters.lightning import state
from otel_train._internal.adapters.lightning.probes import TrainerProbe
from otel_train._internal.adapters.lightning.state import LoggedValues
from otel_train._internal.hooks.instrumentor import switch_on
from otel_train.adapter import Fit, FitCallback, evaluation, guarded

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_LIMITS = ("max_epochs", "max_steps", "accumulate_grad_batches", "gradient_clip_val", "precision")


class TelemetryCallback(FitCallback):
    """Reports a trainer of `lightning` or `pytorch_lightning`. It keeps nothing in checkpoints."""

    _evaluation: Any = None  # of `validate` or `test`, where there is no fit
    _reports = False  # of several such callbacks, only the first reports

    def __new__(cls) -> TelemetryCallback:
        # A trainer takes only subclasses of its own package's `Callback`, so the bases are chosen now.
        names = [name for name in _PACKAGES if name in sys.modules]
        ours: type = cls
        names = names or [_PACKAGES[importlib.util.find_spec("lightning") is None]]
        callback: TelemetryCallback = object.__new__(
            _with_bases(ours, *(importlib.import_module(n).Callback for n in names))
        )
        return callback

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).__bases__[0], ()

    @guarded
    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        switch_on("torch")
        package = next(name for name in _PACKAGES if isinstance(trainer, getattr(sys.modules.get(name), "Trainer", ())))
        first = next(each for each in trainer.callbacks if isinstance(each, TelemetryCallback))
        self._reports = first is self and TrainerProbe.of(sys.modules[package]) is not None
        self._values = LoggedValues()
        if self._reports and stage == "fit":
            limits = {name: getattr(trainer, name) for name in _LIMITS}
            saved = vars(pl_module).get("_hparams")  # reading `hparams` would add it
            self.fit = Fit("lightning", model=pl_module, hyperparameters=[{"trainer": limits}, saved])
            self._steps = self._batches = self._batches_to_step = 0

    @guarded
    def on_sanity_check_start(self, trainer: Any, pl_module: Any) -> None:
        if self.fit:
            self.fit.enter("ignored")

    @guarded
    def on_sanity_check_end(self, trainer: Any, pl_module: Any) -> None:
        if self.fit:
            self.fit.leave("ignored")

    @guarded
    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._automatic = pl_module.automatic_optimization
        self._planned = self._in_epoch = False
        self._updates = self._first_updates = trainer.global_step
        if self.fit and (self._automatic or not self._updates):
            self.fit.resumed(self._updates)

    @guarded
    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if self.fit:
            self._values.report(trainer)
            self.fit.enter("epoch")
            self._planned, self._in_epoch = False, True

    @guarded
    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if (fit := self.fit) is None:
            return
        if not self._planned:
            if not self._in_epoch:  # resumed in the middle of one
                self._in_epoch = True
                fit.enter("epoch")
            self._plan(fit, trainer, batch_idx)
        self._values.report(trainer)
        fit.begin_step()

    @guarded
    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if (fit := self.fit) is None:
            return
        self._batches += 1
        if self._automatic and isinstance(outputs, Mapping):
            fit.add_loss(outputs.get("loss"))
        updates = trainer.global_step
        if updates == self._updates and not fit.has_updated:
            return
        self._updates, self._steps, self._batches_to_step = updates, self._steps + 1, self._batches
        if not self._automatic and self._steps == 1 and updates > self._first_updates:
            fit.resumed(self._first_updates // (updates - self._first_updates))
        fit.end_step()
        if not self._automatic and self._steps.bit_count() == 1:
            self._plan(fit, trainer, batch_idx + 1)

    @guarded
    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self.fit:
            self._values.report(trainer)
            self.fit.leave("epoch")
            self._in_epoch = False

    @guarded
    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if self.fit:
            self.fit.enter("evaluation")
        elif self._reports:
            self._evaluation = evaluation()
            self._evaluation.__enter__()

    @guarded
    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._reports:
            self._values.report(trainer)
            self._end_evaluation()

    on_test_start, on_test_end = on_validation_start, on_validation_end

    @guarded
    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self.fit:
            self._values.report(trainer)
            self.end_fit(reason=state.stop_reason(trainer))

    @guarded
    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.end_fit(exception)

    @guarded
    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self.end_fit()

    def end_fit(self, error: BaseException | None = None, reason: str | None = None) -> None:
        if self.fit is None:
            self._end_evaluation()
        super().end_fit(error, reason)

    def _end_evaluation(self) -> None:
        outside_fit, self._evaluation = self._evaluation, None
        if outside_fit is not None:
            outside_fit.__exit__(None, None, None)
        elif self.fit:
            self.fit.leave("evaluation")

    def _plan(self, fit: Fit, trainer: Any, batches_done: int) -> None:
        self._planned = True
        if self._automatic:
            state.plan_automatic(fit, trainer, batches_done)
        elif self._steps:
            rates = self._steps / self._batches_to_step, (self._updates - self._first_updates) / self._steps
            state.plan_manual(fit, trainer, batches_done, *rates)


@functools.cache
def _with_bases(ours: type, *bases: type) -> type:
    return type(
        ours.__name__, (ours, *(base for base in bases if not issubclass(ours, base))), {"__module__": __name__}
    )
