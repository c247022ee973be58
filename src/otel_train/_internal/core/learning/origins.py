"""Which samples a bad loss came from, and the words for where a NaN began."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from otel_train._internal.core.intervals import Step
from otel_train._internal.core.learning.notes import Batch, Origin
from otel_train._internal.schema.settings import variable

MAX_SAMPLES = 1024
_NAMED_SAMPLES = 16
_SOURCES: dict[str | None, str] = {
    "input": "it came in with the batch",
    "activation": "it began in the forward pass",
    "gradient": "it began in a gradient of the update before",
    "weight": "a weight was not finite when the step began",
}


class Beginning(NamedTuple):
    source: str | None = None
    module: str | None = None
    operation: str | None = None
    is_after_module: bool = False
    samples: list[int] | None = None
    are_at_fault: bool = False  # and not just the whole batch

    def in_words(self) -> Iterator[str]:
        if self.source in _SOURCES:
            module = self.module and f"{'after' if self.is_after_module else 'in'} {self.module}"
            operation = self.operation and f"at the operator {self.operation}"
            yield ", ".join(filter(None, [_SOURCES[self.source], operation, module]))
        if samples := self.samples:
            listed = ", ".join(map(str, samples[:_NAMED_SAMPLES]))
            listed += f" and {len(samples) - _NAMED_SAMPLES:,} more" * (len(samples) > _NAMED_SAMPLES)
            yield f"the dataset's indices {'at fault' if self.are_at_fault else 'in that batch'}: {listed}"


NOWHERE = Beginning()


def beginning(step: Step, before: Step | None) -> Beginning:
    origin = next((each for each in step.notes if isinstance(each, Origin)), None)
    if origin is None:
        return Beginning(samples=samples_in(step.batches))
    found = Beginning(origin.source, origin.module, origin.operation, origin.is_after_module)
    if origin.source == "weight":
        return found
    if origin.source == "gradient":  # it has spoilt the weights, so this step's batch is innocent
        return found._replace(samples=samples_in(before.batches) if before else None)
    samples, batch = samples_in([origin.batch]), origin.batch
    keeps_order = batch is not None and batch[0].order is not None and batch[0].order.rows_follow_indices
    if samples and origin.rows and keeps_order and len(origin.rows) < len(samples) == origin.all_rows:
        return found._replace(samples=[samples[row] for row in origin.rows], are_at_fault=True)
    return found._replace(samples=samples)


def samples_in(batches: Sequence[Batch | None]) -> list[int] | None:
    """Their indices in the loader's dataset. None unless all are known, and are of one loader."""
    found: list[int] = []
    for batch in batches:
        if batch is None or batches[0] is None or batch[0].loader != batches[0][0].loader:
            return None
        if (order := batch[0].order) is None or (indices := order.indices_of(batch[1])) is None:
            return None
        found += indices
    return found if 0 < len(found) <= MAX_SAMPLES else None


def rerun_in_words(step: int) -> str:
    return f"to see where it began, run `export {variable('inspect_step')}={step}` and then the same command again"


def joined_samples(samples: list[int] | None) -> str | None:
    """As an attribute."""
    return ",".join(map(str, samples)) if samples else None


def listed_samples(attribute: object) -> list[int] | None:
    is_list = type(attribute) is str and re.fullmatch(r"-?\d{1,20}(,-?\d{1,20})*", attribute)
    return list(map(int, str(attribute).split(","))) if is_list else None
