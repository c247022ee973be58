"""What a resumed run has lost. A rank judges that by itself, and a report with the attempt before at hand."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from otel_train._internal.core.learning.notes import Start
from otel_train._internal.core.pending import value_of
from otel_train._internal.schema import mistakes, thresholds
from otel_train._internal.schema.record_format import Restored


def restored(starts: Sequence[Start]) -> Restored | None:
    """Of the optimizers of a run's first step. One with no state may be that of a part which joins in late."""
    if not starts:
        return None
    none_has_state = not any(each.has_state for each in starts)
    first, anew = starts[0], next((each for each in starts if each.schedule_rate is not None), starts[0])
    matches = value_of(first.weights_match)
    return Restored(
        anything=any(each.has_state or each.schedule_goes_on or each.loaded_rate is not None for each in starts),
        lacks_state=any(
            each.keeps_state and not each.has_state and (none_has_state or not each.was_loaded) for each in starts
        ),
        weights=None if matches is None else bool(matches),
        file_has_optimizer=first.file_has_optimizer,
        loaded_rate=anew.loaded_rate,
        schedule_rate=anew.schedule_rate,
        location=first.location,
    )


def losses(seen: Restored, saved_rate: float | None, is_own_file: bool) -> Iterator[tuple[mistakes.Cause, str]]:
    """Each with its evidence. `is_own_file`: the weights that were read are known to be this training's."""
    if seen.weights is False and (is_own_file or seen.file_has_optimizer):
        yield mistakes.WEIGHTS_LOST, "At the first update, the model's weights are not those in the checkpoint"
    if seen.lacks_state:
        yield mistakes.STATE_LOST, "At the first update, the optimizer has no state, such as its moments"
    if saved_rate and (rate := seen.schedule_rate) is not None:  # noqa: SIM102
        if not math.isclose(rate, saved_rate, rel_tol=thresholds.RESUMED_RATE_TOLERANCE):
            evidence = (
                f"The schedule starts again, at a learning rate of {rate:.3g}; at the save it was {saved_rate:.3g}"
            )
            yield mistakes.SCHEDULE_LOST, evidence
