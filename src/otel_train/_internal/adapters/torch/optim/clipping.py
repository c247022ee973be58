"""The gradient norm, where the script computes it for clipping."""

from __future__ import annotations

from typing import Any

import torch

from otel_train._internal.adapters.torch import dynamo, wrapping
from otel_train._internal.adapters.torch.learning.probe import LearningProbe
from otel_train._internal.adapters.torch.optim.scalers import ScalerProbe
from otel_train._internal.compat.wrappers import stands_for
from otel_train._internal.hooks.probe import Probe
from otel_train._internal.readers import read
from otel_train._internal.runtime import local, runs


class ClippingProbe(Probe):
    name = "watching gradient clipping"

    def __init__(self, scalers: ScalerProbe, learning: LearningProbe) -> None:
        super().__init__()
        self._scalers, self._learning = scalers, learning

    def install(self) -> None:
        utils: Any = torch.nn.utils
        is_given_the_norm = hasattr(utils, "clip_grads_with_norm_")  # from PyTorch 2.6, `clip_grad_norm_` calls it
        name = "clip_grads_with_norm_" if is_given_the_norm else "clip_grad_norm_"
        clip = getattr(utils, name)

        @dynamo.transparent
        @stands_for(clip)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            is_seen = not dynamo.is_tracing() and self.on
            if is_seen:
                norm = args[2] if len(args) > 2 else kwargs.get("total_norm")
                self._report(norm if is_given_the_norm else None, args[0] if args else kwargs.get("parameters"))
            try:
                result = clip(*args, **kwargs)
            except BaseException as error:
                wrapping.passing(error)
                raise
            if is_seen and not is_given_the_norm:
                self._report(result, None)
            return result

        self.replace(utils, name, wrapper)

    @dynamo.hidden
    def _report(self, norm: Any, about_to_clip: Any) -> None:
        value = None if norm is None else read(norm)
        if about_to_clip is not None:
            self._learning.before_clipping(about_to_clip, None if self._scalers.in_use else value)
        if value is not None:
            local.thread.emit.gradient_norm(value, self._scalers.in_use)
            if runs.current.raising:
                runs.stop_if_nonfinite(value)
