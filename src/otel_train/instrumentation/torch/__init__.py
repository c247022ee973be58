"""The instrumentor for plain PyTorch."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Collection
from types import ModuleType
from typing import TYPE_CHECKING, Any

from opentelemetry.instrumentation.instrumentor import BaseInstrumentor
from wrapt import register_post_import_hook

from otel_train.diagnostics import fault, warn_once
from otel_train.export.sdk_guards import isolate_random
from otel_train.process.children import instrument_children
from otel_train.session import session

if TYPE_CHECKING:
    from otel_train.instrumentation.torch.hooks import Hooks

__all__ = ["TorchInstrumentor"]

_OLDEST = (2, 4)


class TorchInstrumentor(BaseInstrumentor):
    """Watches any PyTorch training loop. Works before or after `import torch`, and never imports it first."""

    _hooks: Hooks | None = None
    _generation = 0  # an import hook can't be withdrawn, only outdated

    def instrumentation_dependencies(self) -> Collection[str]:
        return ()

    def _instrument(self, **kwargs: Any) -> None:
        if session.enabled:
            isolate_random()
            session.providers = (
                kwargs.get("tracer_provider"),
                kwargs.get("meter_provider"),
                kwargs.get("logger_provider"),
            )
            self._after_import("torch", self._install)

    def _uninstrument(self, **kwargs: Any) -> None:
        self._generation += 1
        session.providers = (None, None, None)
        if self._hooks is not None:
            self._hooks.remove()
            self._hooks = None
            if session.options is None:
                session.finish()

    def _after_import(self, name: str, action: Callable[[ModuleType], None]) -> None:
        register_post_import_hook(functools.partial(self._imported, self._generation, action), name)

    def _imported(self, generation: int, action: Callable[[ModuleType], None], module: ModuleType) -> None:
        if generation == self._generation:
            try:
                action(module)
            except Exception as error:  # it would break the script's own import
                fault(f"watching {module.__name__}", error)

    def _install(self, torch: ModuleType) -> None:
        if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < _OLDEST:
            oldest = ".".join(map(str, _OLDEST))
            warn_once(f"PyTorch {torch.__version__} is older than {oldest}, so only the explicit API reports")
            return
        from otel_train.instrumentation.torch.hooks import Hooks

        instrument_children()
        session.watch_notebook()
        self._hooks = Hooks()
        self._hooks.install(self._after_import)
