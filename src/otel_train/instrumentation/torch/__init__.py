"""The instrumentor for plain PyTorch."""

from __future__ import annotations

from types import ModuleType

from otel_train._internal.hooks.instrumentor import Instrumentor, is_supported

__all__ = ["TorchInstrumentor"]


class TorchInstrumentor(Instrumentor):
    """Watches any PyTorch training loop. Works before or after `import torch`, and never imports it first."""

    def _wait_for_imports(self) -> None:
        self._after_import("torch", self._install)

    def _install(self, torch: ModuleType) -> None:
        if is_supported(torch):
            from otel_train._internal.adapters.torch.hooks import Hooks

            hooks = Hooks()
            self._attached(hooks.remove)
            hooks.install(self._after_import)
