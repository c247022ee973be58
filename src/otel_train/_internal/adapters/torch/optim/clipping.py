"""The gradient norm, where the script computes it for clipping."""

from __future__ import annotations

from typing import Any

import torch

from otel_train._internal.adapters.torch import dynamo, wrapping
from otel_train._internal.adapters.torch.optim.scalers import ScalerProbe
from otel_train._internal.compat.wrappers import stands_for
from otel_train._internal.hooks.probe import Probe
from otel_train._internal.readers import read
from otel_train._internal.runtime import local, runs


class ClippingProbe(Probe):
    name = "watching gradient clipping"

    def __init__(self, scalers: ScalerProbe) -> None:
        super().__init__()
        self._scalers = scalers

    def install(self) -> None:
        utils: Any = torch.nn.utils
        if not hasattr(utils, "clip_grads_with_norm_"):  # from PyTorch 2.6, `clip_grad_norm_` calls it
            self.replace(utils, "clip_grad_norm_", wrapping.followed_by(utils.clip_grad_norm_, self._report))
            return
        clip = utils.clip_grads_with_norm_

        @dynamo.transparent
        @stands_for(clip)
        def clip_grads_with_norm_(*args: Any, **kwargs: Any) -> Any:
            if not dynamo.is_tracing():
                self._report(None, args[2] if len(args) > 2 else kwargs.get("total_norm"))
            try:
                return clip(*args, **kwargs)
            except BaseException as error:
                wrapping.passing(error)
                raise

        self.replace(utils, "clip_grads_with_norm_", clip_grads_with_norm_)

    @dynamo.hidden
    def _report(self, _: Any, norm: Any) -> None:
        if self.on and (value := read(norm)) is not None:
            local.thread.emit.gradient_norm(value, self._scalers.in_use)
            if runs.current.raising:
                runs.stop_if_nonfinite(value)
