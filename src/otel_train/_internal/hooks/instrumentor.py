"""What all the instrumentors do alike: wait for a framework's import, check its version, and undo."""

from __future__ import annotations

import functools
import importlib
import os
import re
import sys
from collections.abc import Callable, Collection, Mapping
from types import ModuleType
from typing import Any, ClassVar, TypeVar

from opentelemetry.instrumentation.instrumentor import BaseInstrumentor
from wrapt import register_post_import_hook

from otel_train._internal.compat.greenlets import prepare_hubs
from otel_train._internal.compat.own_providers import note_the_launchers
from otel_train._internal.compat.sdk import isolate_random
from otel_train._internal.hooks.installed import installed
from otel_train._internal.hooks.probe import Probe
from otel_train._internal.runtime import attach, detach, runs
from otel_train._internal.schema.releases import SUPPORTED, needed_instead
from otel_train._internal.util import diagnostics
from otel_train._internal.util.diagnostics import fault, warn_once

_Probe = TypeVar("_Probe", bound="FrameworkProbe")

# By entry point: the module under this package, and the class.
INSTRUMENTORS = {
    "torch": ("torch", "TorchInstrumentor"),
    "lightning": ("lightning", "LightningInstrumentor"),
    "transformers_trainer": ("transformers", "TransformersInstrumentor"),
    "keras": ("keras", "KerasInstrumentor"),
    "jax": ("jax", "JaxInstrumentor"),
    "dmlcloud": ("dmlcloud", "DmlcloudInstrumentor"),
    "torchtitan": ("torchtitan", "TorchtitanInstrumentor"),
    "megatron": ("megatron", "MegatronInstrumentor"),
    "olmo_core": ("olmo_core", "OlmoCoreInstrumentor"),
    "verl": ("verl", "VerlInstrumentor"),
    "trackers": ("trackers", "TrackersInstrumentor"),
}


def is_supported(module: ModuleType) -> bool:
    package = module.__name__.partition(".")[0]
    if package not in SUPPORTED:
        return True
    version = str(getattr(sys.modules[package], "__version__", ""))
    if (needed := needed_instead(package, version)) is None:
        return True
    left = "the explicit API" if package == "torch" else "the PyTorch hooks and the explicit API"
    warn_once(f"{package} {version} is not supported ({needed} is needed); you can still use {left}")
    return False


def switch_on(name: str) -> None:
    """For where `opentelemetry-instrument` may not have been: a script with a callback of ours, or a Ray worker."""
    if name not in re.split(r"\s*,\s*", os.environ.get("OTEL_PYTHON_DISABLED_INSTRUMENTATIONS", "").strip()):
        module, kind = INSTRUMENTORS[name]
        instrumentor = getattr(importlib.import_module(f"otel_train.instrumentation.{module}"), kind)()
        if not instrumentor.is_instrumented_by_opentelemetry:
            instrumentor.instrument()


class FrameworkProbe(Probe):
    """Wraps the functions of one module of a framework. A subclass does that in `install`."""

    def __init__(self, module: ModuleType) -> None:
        super().__init__()
        self.module: Any = module
        self.name = getattr(self, "name", f"watching {module.__name__}")

    @classmethod
    def of(cls: type[_Probe], module: ModuleType) -> _Probe | None:
        """The module's one probe of this class, installed on first use. None if it is unsupported or has failed."""
        if (key := (cls, module.__name__)) not in installed.probes and runs.enabled and is_supported(module):
            installed.add(key, probe := cls(module))
            try:
                probe.install()
            except Exception as error:
                probe.fail(error)
        found: _Probe | None = installed.probes.get(key)
        return found if found is not None and found.on else None


class Instrumentor(BaseInstrumentor):
    """Installs each of `probes` once the script has imported its module. It never imports a framework itself."""

    probes: ClassVar[Mapping[str, str]] = {}  # by the module to wait for: the probe's class, as "module:Class"
    _generation = 0  # an import hook can't be withdrawn, only outdated
    _removals: list[Callable[[], None]]

    def instrumentation_dependencies(self) -> Collection[str]:
        return ()

    def _instrument(self, **kwargs: Any) -> None:
        self._removals = []
        if runs.enabled:
            isolate_random()
            prepare_hubs()
            if "sitecustomize" in sys.modules and getattr(
                sys.modules["sitecustomize"].__spec__, "_initializing", False
            ):
                note_the_launchers()
            given = kwargs.get("tracer_provider"), kwargs.get("meter_provider"), kwargs.get("logger_provider")
            if any(given):
                runs.from_hooks.providers = given
                self._removals.append(lambda: setattr(runs.from_hooks, "providers", (None, None, None)))
            self._wait_for_imports()

    def _uninstrument(self, **kwargs: Any) -> None:
        self._generation += 1
        while self._removals:
            self._removals.pop()()
        detach(self)

    def _wait_for_imports(self) -> None:
        for name, probe in self.probes.items():
            self._after_import(name, functools.partial(self._watch, probe))

    def _watch(self, place: str, module: ModuleType) -> None:
        where, _, kind = place.partition(":")
        if probe := getattr(importlib.import_module(where), kind).of(module):
            self._attached(probe.remove)

    def _attached(self, remove: Callable[[], None]) -> None:
        attach(self)
        self._removals += remove, _end_inferred_run

    def _after_import(self, name: str, action: Callable[[ModuleType], None]) -> None:
        register_post_import_hook(functools.partial(self._imported, self._generation, action), name)

    def _imported(self, generation: int, action: Callable[[ModuleType], None], module: ModuleType) -> None:
        if generation == self._generation:
            diagnostics.strict = runs.settings().strict  # the script may have set it since we were imported
            try:
                action(module)
            except Exception as error:  # it would break the script's own import
                fault(f"watching {module.__name__}", error)


def _end_inferred_run() -> None:
    if runs.current.options is None:
        runs.finish()


def lazy_callback(package: str) -> Callable[[str], Any]:
    """A module's `__getattr__`: the callback's base class is the framework's, which must not be imported early."""

    def find(name: str) -> Any:
        if name != "TelemetryCallback":
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return importlib.import_module(f"{package}.callback").TelemetryCallback

    return find
