"""Rules that a rank applies to itself for the alerts, and that the report applies to its record."""

from __future__ import annotations

from collections.abc import Mapping

from otel_train._internal.schema import thresholds
from otel_train._internal.schema.mistakes import SKIPPED
from otel_train._internal.schema.sources import estimates


def main_inert_reason(inert_steps: Mapping[str, int], skipped_steps: int, steps: int) -> tuple[str, int] | None:
    """Why most updates changed nothing, if they did not, and in how many steps."""
    reason, count = max({SKIPPED: skipped_steps, **inert_steps}.items(), key=lambda pair: pair[1])
    is_most = count > max(thresholds.NOT_LEARNING_MIN_STEPS, thresholds.NOT_LEARNING_SHARE * steps)
    return (reason, count) if is_most else None


def is_plan_certain(source: str, exited_in_loop: bool) -> bool:
    """One that was only inferred is wrong rather than missed, unless the script exited from inside its loop."""
    return exited_in_loop or not estimates({"planned_steps": source})


def is_well_short(step: int, planned: int) -> bool:
    return step < min(thresholds.STOPPED_EARLY_SHARE * planned, planned - 1)
