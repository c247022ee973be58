"""The callback for dmlcloud. Its loop is the script's own, whose steps the PyTorch hooks see."""

from __future__ import annotations

from typing import Any

import dmlcloud

from otel_train._internal.core.facts import FitPlan, Trainer
from otel_train._internal.core.intervals import Epoch, Stage
from otel_train._internal.hooks.fit import Fit, FitCallback, guarded, log_scalars
from otel_train._internal.hooks.hyperparameters import flatten
from otel_train._internal.hooks.instrumentor import is_supported, switch_on
from otel_train._internal.runtime import runs


class TelemetryCallback(FitCallback, dmlcloud.Callback):
    """Reports a pipeline as one run. Give it to the pipeline's `add_callback`."""

    @guarded
    def pre_run(self, pipe: Any) -> None:
        switch_on("torch")
        if is_supported(dmlcloud) and ours_in(pipe) is self:
            self._fit = Fit(Trainer("dmlcloud", pipe.name, flatten(pipe.config)), marks_steps=False)

    @guarded
    def pre_stage(self, stage: Any) -> None:
        if self._fit:
            self._fit.begin_stage(str(stage.name))

    @guarded
    def pre_epoch(self, stage: Any) -> None:
        if self._fit:
            self._fit.begin(Epoch)
            ends_run = stage is stage.pipe.stages[-1] and stage._run_epoch_overridden and stage.max_epochs
            self._fit.plan(FitPlan(epochs=stage.max_epochs - stage.current_epoch if ends_run else None))

    @guarded
    def post_epoch(self, stage: Any) -> None:
        if self._fit:
            reduced = stage.history.last().items() if stage.history.num_steps else ()
            log_scalars({name: value for name, value in reduced if not name.startswith("misc/")}, "last")
            self._fit.leave(Epoch)

    @guarded
    def post_stage(self, stage: Any) -> None:
        if self._fit:
            self._fit.leave(Stage)

    @guarded
    def cleanup(self, pipe: Any, exc_type: Any, exc_value: BaseException | None, traceback: Any) -> None:
        if self._fit:
            self._end_fit(exc_value)
            if runs.is_inferred():
                runs.finish(wait=False)


def ours_in(pipe: Any) -> TelemetryCallback | None:
    return next((each for each in pipe.callbacks if isinstance(each, TelemetryCallback)), None)
