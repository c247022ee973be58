"""The gradient norm, where the script computes it to clip by."""

from __future__ import annotations

from typing import Any

import torch

from otel_train._internal.adapters.torch import dynamo, errors
from otel_train._internal.adapters.torch.training import Training
from otel_train._internal.compat.wrappers import stands_for
from otel_train._internal.hooks.probe import Probe
from otel_train._internal.readers import read
from otel_train._internal.runtime import local, runs


class ClippingProbe(Probe):
    name = "watching gradient clipping"

    def __init__(self, training: Training) -> None:
        super().__init__()
        self._training = training

    def install(self) -> None:
        utils: Any = torch.nn.utils
        if hasattr(utils, "clip_grads_with_norm_"):  # from PyTorch 2.6, where `clip_grad_norm_` calls it
            self._watch_given_norm(utils)
        else:
            self._watch_returned_norm(utils)

    def _watch_given_norm(self, utils: Any) -> None:
        clip = utils.clip_grads_with_norm_

        @dynamo.transparent
        @stands_for(clip)
        def clip_grads_with_norm_(*args: Any, **kwargs: Any) -> Any:
            if not dynamo.is_tracing():
                self._report(args[2] if len(args) > 2 else kwargs.get("total_norm"))
            try:
                return clip(*args, **kwargs)
            except BaseException as error:
                errors.passing(error)
                raise

        self.replace(utils, "clip_grads_with_norm_", clip_grads_with_norm_)

    def _watch_returned_norm(self, utils: Any) -> None:
        clip = utils.clip_grad_norm_

        @dynamo.transparent
        @stands_for(clip)
        def clip_grad_norm_(*args: Any, **kwargs: Any) -> Any:
            try:
                norm = clip(*args, **kwargs)
            except BaseException as error:
                errors.passing(error)
                raise
            if not dynamo.is_tracing():
                self._report(norm)
            return norm

        self.replace(utils, "clip_grad_norm_", clip_grad_norm_)

    @dynamo.hidden
    def _report(self, norm: Any) -> None:
        if self.on and (reading := read(norm)) is not None:
            local.thread.emit.gradient_norm(reading, self._training.scaling)
            if runs.raising:
                runs.stop_if_nonfinite(reading)
