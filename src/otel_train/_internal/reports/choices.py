"""Finds the metric or the hyperparameter that the user has named."""

from __future__ import annotations

import difflib
import unicodedata
from collections.abc import Collection, Iterable

from otel_train._internal.records.curves import Scalar
from otel_train._internal.records.lines import RecordError
from otel_train._internal.schema import curve_names, parsing
from otel_train._internal.schema.curve_names import Mode

_LISTED = 40
_MANY_POINTS = 100  # more than most runs have epochs


class NeedsMode(RecordError):
    pass


def named(typed: str, known: Collection[str], kind: str) -> str:
    """Letter case and separators don't matter, and the last part of a dotted name will do, if only one fits."""
    if typed in known:
        return typed
    plain = _plain(typed := parsing.unquoted(typed))
    ends = [name for name in known if _plain(name.rpartition(".")[2]) == plain]
    found = [typed] if typed in known else [name for name in known if _plain(name) == plain] or ends
    if len(found) == 1:
        return found[0]
    if found:
        raise RecordError(f"the {kind} {typed!r} could be any of: {', '.join(found[:_LISTED])}")
    if not known:
        raise RecordError(f"there is no {kind} {typed!r}: no {kind}s were recorded")
    names = list(dict.fromkeys([*difflib.get_close_matches(typed[:200], known), *known]))
    more = f" and {len(names) - _LISTED:,} more" * (len(names) > _LISTED)
    raise RecordError(f"there is no {kind} {typed[:80]!r}; the known ones are: {', '.join(names[:_LISTED])}{more}")


def mode_of(metric: str, given: Mode | None) -> Mode:
    if (mode := given or curve_names.better(metric)) is None:
        raise NeedsMode(f"the name {metric!r} does not say whether lower or higher is better; give --mode min or max")
    return mode


def validation_metric(names: Iterable[str]) -> str | None:
    """The one to go by if the user names none: a loss before any other."""
    ranked = [order for name in names if (order := curve_names.validation_order(name))]
    return min(ranked)[-1] if ranked else None


def is_noisy(name: str, known: Scalar | None) -> bool:
    """Whether its values are single batches' of the training, so that the best of them is only the luckiest."""
    if known is None or curve_names.validation_rank(name) is not None:
        return False
    return name == curve_names.LOSS or known.points >= _MANY_POINTS


def _plain(name: str) -> str:
    """A mark, such as an accent or a vowel of Devanagari, is a part of its word however it was typed."""
    letters = unicodedata.normalize("NFC", name).lower()
    spaced = (each if each.isalnum() or unicodedata.category(each)[0] == "M" else " " for each in letters)
    return "_".join("".join(spaced).split())
