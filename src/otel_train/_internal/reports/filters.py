"""`--where`: which runs a condition means. Where it can be read in two ways, a message says so."""

from __future__ import annotations

import contextlib
import operator
import re
import unicodedata
from collections.abc import Callable, Collection, Mapping, Sequence

from otel_train._internal.records.lines import RecordError
from otel_train._internal.reports import choices
from otel_train._internal.reports.text import tell
from otel_train._internal.schema import parsing
from otel_train._internal.schema.parsing import Condition
from otel_train._internal.schema.settings import variable
from otel_train._internal.util.redaction import WITHHELD

_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_NEXT_CONDITION = r"(?i)(?:\s*(?:[,;]|&&?|\sand\s)\s*|\s+)(?=[^\s,;&=!<>]+\s*(?:!?=|[<>]))"
_LISTED = 20


def matching(
    runs: Sequence[Mapping[str, object]], conditions: Sequence[Condition], note: Callable[[str], None] = tell
) -> list[int]:
    """The places of the runs, given by their hyperparameters, that meet all the conditions."""
    known, kept = dict.fromkeys(name for run in runs for name in run) if conditions else {}, list(range(len(runs)))
    for condition in (each for typed in conditions for each in _apart(typed, runs, known)):
        name = choices.named(condition.name, known, "hyperparameter")
        values, wanted = [runs[at].get(name) for at in kept], f"{name}{condition.sign}{condition.value}"
        if WITHHELD in values and _folded(condition.value) not in ("", "none", "null"):
            raise RecordError(f"{name} is withheld in some runs, so {wanted} can't be judged; {how_to_allow([name])}")
        holds = _test(condition, [run.get(name) for run in runs], wanted)
        if not (meeting := [at for at, value in zip(kept, values, strict=True) if holds(value)]):
            raise RecordError(f"no run has {wanted}; {_listed(values)}")
        if condition.sign == "!=" and meeting == kept:
            note(f"{wanted} leaves out no run; {_listed(values)}")
        kept = meeting
    return kept


def setting_in_words(value: object) -> str:
    return "" if value is None else f"{value:.6g}" if type(value) is float else str(value)


def how_to_allow(names: Sequence[str]) -> str:
    return f"if it is not a secret, train with {variable('allow')}={','.join(names)} to show it"


def _listed(values: list[object]) -> str:
    distinct = list(dict.fromkeys(setting_in_words(each) or "none" for each in values))
    return f"the values are: {', '.join(distinct[:_LISTED])}{', ...' * bool(distinct[_LISTED:])}"


def _apart(typed: Condition, runs: Sequence[Mapping[str, object]], known: Collection[str]) -> list[Condition]:
    """`seed=1,amp=true` is two conditions, unless a run has that very text."""
    value, *more = re.split(_NEXT_CONDITION, typed.value)
    name = choices.named(typed.name, known, "hyperparameter")
    if not more or any(_equals(run.get(name), typed.value) for run in runs):
        return [typed]
    return [typed._replace(value=parsing.unquoted(value)), *map(parsing.condition, more)]


def _test(condition: Condition, column: list[object], wanted: str) -> Callable[[object], bool]:
    typed = condition.value
    if re.fullmatch(r"[-+]?\d+,\d+(e[-+]?\d+)?", typed, re.IGNORECASE):
        _refuse_a_comma_in_a_number(typed, column, wanted, is_order=condition.sign in _ORDERS)
    if condition.sign in _ORDERS:
        if (limit := _number(typed)) is None:
            raise RecordError(f"{wanted}: expected a number after {condition.sign}")
        return lambda value: (number := _number(value)) is not None and _ORDERS[condition.sign](number, limit)
    meant = [typed]
    if len(either := [*map(parsing.unquoted, re.split(r",(?![^\[(]*[\])])", typed))]) > 1:
        if not (is_one_value := _is_among(column, [typed])):
            meant = either
        if is_one_value and _is_among(column, either) and typed[0] not in "[(":
            raise RecordError(
                f"{wanted} may mean that one list, or any of its items; write [{typed}] for the list, or '{typed},' "
                "for any of them"
            )
    return lambda value: any(_equals(value, each) for each in meant if each or not typed) == (condition.sign == "=")


def _refuse_a_comma_in_a_number(typed: str, column: list[object], wanted: str, is_order: bool) -> None:
    decimal, grouped = typed.replace(",", "."), typed.replace(",", "")
    is_grouped = re.fullmatch(r"[1-9]\d{0,2},\d{3}", typed)
    if (
        is_grouped
        and (is_order or _is_among(column, [grouped]))
        and not _is_among(column, [*typed.split(","), decimal])
    ):
        return
    if is_order or re.search(r",0\d", typed) or _is_among(column, [decimal, *[grouped] * bool(is_grouped)]):
        several = "" if is_order else f", or '{typed.replace(',', ', ')}' for two"
        one = f"{decimal} or {grouped}" if is_grouped else decimal
        raise RecordError(f"the comma in {wanted} is ambiguous; write {one} for one number{several}")


def _is_among(column: list[object], typed: list[str]) -> bool:
    return any(_equals(value, each) for value in column for each in typed if each)


def _equals(value: object, typed: str) -> bool:
    if _folded(typed) in ("", "none", "null"):
        return value is None or _folded(value) == _folded(typed)
    if type(value) is bool or _folded(value) in ("true", "false"):
        with contextlib.suppress(ValueError):
            return parsing.switch(str(value)) == parsing.switch(typed)
    if (number := _number(value)) is not None and (other := _number(typed)) is not None:
        return number == other or setting_in_words(value) == typed  # as a table has rounded it
    items, others = _items(str(value)), _items(typed)
    if type(value) is str and (items, others) != ([value], [typed]) and not typed.endswith(","):
        return len(items) == len(others) and all(map(_equals, items, others))
    return value is not None and _folded(value) == _folded(typed)


def _items(text: str) -> list[str]:
    """Those of a list, however it is bracketed, spaced or quoted. Any other text is its own only item."""
    if "," not in text and not re.fullmatch(r"\[.*\]|\(.*\)", text):
        return [text]
    return [each.strip(" '\"") for each in re.sub(r"[][()]", "", text).rstrip(", ").split(",")]


def _number(value: object) -> float | None:
    """Also of text: YAML reads `1e-4` as that."""
    if isinstance(value, int | float):
        return value
    with contextlib.suppress(ValueError, TypeError):
        return parsing.any_number(value)
    return None


def _folded(value: object) -> str:
    return unicodedata.normalize("NFC", str(value)).lower()
