"""optax outside any jitted function that we see: the making of an optimizer, and its updates."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator

from otel_train._internal.hooks.instrumentor import FrameworkProbe, is_supported
from otel_train._internal.hooks.probe import Arguments
from otel_train._internal.readers import is_inside_jit
from otel_train._internal.runtime import local, runs


class OptaxProbe(FrameworkProbe):
    name = "watching optax"

    def install(self) -> None:
        if not is_supported(sys.modules["jax"]):
            return
        from otel_train._internal.adapters.jax.training import UNSEEN, Updater, training

        updater = Updater()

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
                runs.unseen_steps = UNSEEN
            else:
                training.updated(updater)

        self.surround([self.module, sys.modules["optax._src.combine"]], "chain", making)  # every optimizer is one
        self.surround(self.module, "apply_updates", applying)
        self._undo.append(training.reset)
