"""The plan that a script's options give, where they leave no doubt. Steps here count from the start of this run."""

from __future__ import annotations

from otel_train._internal.core.epochs import Epochs
from otel_train._internal.core.facts import Length, Script
from otel_train._internal.core.plans import Plan
from otel_train._internal.schema.sources import from_option


def plan_of(script: Script, epochs: Epochs, before: int, accumulates: bool) -> Plan | None:
    """`before`: the steps before a resume. Options that could each be meant must agree, to within an epoch."""
    lengths = [each for each in script.lengths if each.holds()]
    if not lengths or (script.resumes and not before):
        return None
    in_epoch = epochs.usual_steps(whole_loader=bool(before), measured_only=script.cuts_epochs)
    ends = {each: end for each in lengths if (end := _end(each, in_epoch, accumulates)) is not None}
    slack = (in_epoch or 0) * any(each.unit == "epochs" for each in lengths)
    if len(ends) < len(set(lengths)) or max(ends.values()) - min(ends.values()) > max(0, slack - 1):
        return None
    first = min(ends, key=ends.__getitem__)
    return Plan(ends[first] - before, from_option(first.name))


def _end(length: Length, in_epoch: float | None, accumulates: bool) -> int | None:
    if length.unit == "epochs":
        return None if in_epoch is None else round(length.total * in_epoch)
    return None if length.unit == "iterations" and accumulates else length.total
