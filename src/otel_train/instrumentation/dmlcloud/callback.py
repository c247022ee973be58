"""The callback for dmlcloud. The script writes the loop, so the PyTorch hooks report the steps."""

from __future__ import annotations

from typing import Any

import dmlcloud

from otel_train._internal.hooks.instrumentor import is_supported, switch_on
from otel_train._internal.runtime import runs
from otel_train.adapter import Fit, FitCallback, guarded, log


class TelemetryCallback(FitCallback, dmlcloud.Callback):
    """Reports a pipeline as one run. Give it to the pipeline's `add_callback`."""

    @guarded
    def pre_run(self, pipe: Any) -> None:
        switch_on("torch")
        if is_supported(dmlcloud) and callback_of(pipe) is self:
            self.fit = Fit("dmlcloud", run_name=pipe.name, hyperparameters=pipe.config, marks_steps=False)

    @guarded
    def pre_stage(self, stage: Any) -> None:
        if self.fit:
            self.fit.enter("stage", str(stage.name))

    @guarded
    def pre_epoch(self, stage: Any) -> None:
        if self.fit:
            self.fit.enter("epoch")
            ends_run = stage is stage.pipe.stages[-1] and stage._run_epoch_overridden and stage.max_epochs
            self.fit.plan(epochs=stage.max_epochs - stage.current_epoch if ends_run else None)

    @guarded
    def post_epoch(self, stage: Any) -> None:
        if self.fit:
            reduced = stage.history.last().items() if stage.history.num_steps else ()
            log({name: value for name, value in reduced if not name.startswith("misc/")}, "last")
            self.fit.leave("epoch")

    @guarded
    def post_stage(self, stage: Any) -> None:
        if self.fit:
            self.fit.leave("stage")

    @guarded
    def cleanup(self, pipe: Any, exc_type: Any, exc_value: BaseException | None, traceback: Any) -> None:
        if self.fit:
            self.end_fit(exc_value)
            if runs.is_inferred():
                runs.finish(wait=False)


def callback_of(pipe: Any) -> TelemetryCallback | None:
    return next((each for each in pipe.callbacks if isinstance(each, TelemetryCallback)), None)
