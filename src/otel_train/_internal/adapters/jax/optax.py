"""Sees optax optimizers being made, and their updates outside the jitted functions that `JitProbe` wraps."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator

from otel_train._internal.adapters.jax.jit import JitProbe
from otel_train._internal.adapters.jax.training import UNSEEN, Updater
from otel_train._internal.hooks.instrumentor import FrameworkProbe
from otel_train._internal.hooks.probe import Arguments
from otel_train._internal.readers import is_inside_jit
from otel_train._internal.runtime import local, runs
from otel_train._internal.schema import features


class OptaxProbe(FrameworkProbe):
    name = "watching optax"

    def install(self) -> None:
        if (jit := JitProbe.of(sys.modules["jax"])) is None:
            return
        training, updater = jit.training, Updater()

        @contextlib.contextmanager
        def making(_: Arguments) -> Iterator[None]:
            yield
            training.has_optax_optimizer = True
            runs.expect_training()

        @contextlib.contextmanager
        def applying(_: Arguments) -> Iterator[None]:
            yield
            if local.thread.inside:  # a jitted function that we see is being traced
                return
            if is_inside_jit():
                runs.from_hooks.unseen_steps = UNSEEN
            else:
                training.updated(updater)

        if features.is_available(features.OPTAX_OPTIMIZERS):  # every optimizer is a chain
            self.surround([self.module, sys.modules["optax._src.combine"]], "chain", making)
        else:  # assume one, so that accumulated gradients never count as steps
            training.has_optax_optimizer = True
        self.surround(self.module, "apply_updates", applying)
