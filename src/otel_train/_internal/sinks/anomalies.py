"""Anomalies as events, and in words."""

from __future__ import annotations

from otel_train._internal.core.anomalies import Anomaly, NonFinite, OutOfMemory, Spike, Stall
from otel_train._internal.hardware.host import HostMonitor
from otel_train._internal.schema import catalog
from otel_train._internal.sinks.points import Attributes, known, memory_points
from otel_train._internal.util.wording import duration

EVENT_NAMES: dict[type, str] = {
    NonFinite: catalog.NONFINITE_EVENT,
    Spike: catalog.SPIKE_EVENT,
    Stall: catalog.STALL_EVENT,
    OutOfMemory: catalog.OUT_OF_MEMORY_EVENT,
}
_HOST_FIGURES = (catalog.PROCESS_MEMORY, catalog.HOST_MEMORY_AVAILABLE, catalog.HOST_MEMORY_LIMIT)


def event_of(anomaly: Anomaly) -> tuple[str, Attributes]:
    """Its severity and attributes."""
    if isinstance(anomaly, NonFinite):
        save = anomaly.last_good
        attributes = {
            catalog.NONFINITE_VALUE: str(anomaly.value),
            catalog.SCALAR_NAME: anomaly.name,
            catalog.PATH: save.path if save else None,
            catalog.CHECKPOINT_STEP: save.step_number if save else None,
        }
        return "ERROR", known(attributes)
    if isinstance(anomaly, Spike):
        return "WARN", {catalog.LOSS.name: anomaly.loss, catalog.USUAL_LOSS: anomaly.usual}
    if isinstance(anomaly, Stall):
        times = {catalog.IDLE_TIME.name: anomaly.idle, catalog.STALL_THRESHOLD.name: anomaly.threshold}
        return "WARN", known({catalog.PHASE_NAME: anomaly.phase, catalog.STACK: anomaly.stack, **times})
    host = HostMonitor().read()
    figures = [*memory_points(anomaly.memory), *((metric, host.get(metric)) for metric in _HOST_FIGURES)]
    memory = known({metric.name: value for metric, value in figures})
    return "ERROR", {catalog.MESSAGE: anomaly.message, **memory}


def in_words(anomaly: Anomaly, rank: int) -> str:
    where = f"at step {anomaly.step_number:,} on rank {rank}"
    if isinstance(anomaly, NonFinite):
        text = f"{anomaly.name or 'the loss'} is {anomaly.value} {where}"
        if (save := anomaly.last_good) is None:
            return text
        return (
            f"{text}; the last good checkpoint is {f'{save.path}, ' if save.path else ''}from step {save.step_number:,}"
        )
    if isinstance(anomaly, Spike):
        return f"the loss jumped from about {anomaly.usual:.4g} to {anomaly.loss:.4g} {where}"
    if isinstance(anomaly, Stall):
        return f"stalled {where}: no progress for {duration(anomaly.idle)} in phase {anomaly.phase}"
    return f"out of memory {where}: {anomaly.message}"
