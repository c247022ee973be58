"""Which checkpoints have good weights, for a live run and for its record alike."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol


class Save(Protocol):
    step_number: int
    error: str | None
    finite: bool | None
    holds_weights: bool | None
    in_a_rise: bool


def is_good(save: Save, bad_step: int | None = None, after_an_update: bool = True) -> bool:
    """`bad_step`: the first at which a value was not finite.

    With `after_an_update`, that value is a loss from the weights that an optimizer left in the step before. A bad
    gradient there may be its cause, so a save of that step is good only if its weights were seen to be finite.
    """
    if save.error or save.finite is False:
        return False
    return bad_step is None or save.step_number < bad_step - (after_an_update and not save.finite)


def is_before_a_rise(save: Save, onset: int | None) -> bool:
    """`onset`: the first step with a high loss. That loss came from the weights of the step before."""
    return not save.in_a_rise and (onset is None or save.step_number < onset - 1)


def weights_among(saves: Sequence[Save]) -> bool | None:
    """The `holds_weights` of those that count. Scripts also save predictions, statistics and an optimizer alone."""
    return any(each.holds_weights for each in saves) or None
