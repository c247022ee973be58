"""What a check returns when it finds something."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from otel_train._internal.records.ranks import Rank
from otel_train._internal.records.runs import numbers_in_words

_Value = TypeVar("_Value")
_NAMED_HOSTS = 4


@dataclass(frozen=True)
class Origin:
    """Where a divergence began. The fields are keys of `--json`, so they can't be renamed."""

    source: str | None
    module: str | None
    operation: str | None
    samples: list[int] | None


@dataclass(frozen=True)
class Finding:
    """The fields are keys of `--json`, so they can't be renamed."""

    kind: str = field(default="", kw_only=True)  # filled in from the check's row in `VERDICTS`
    headline: str
    evidence: list[str]
    advice: str | None = None
    step: int | None = None
    rank: int | None = None  # the first of `ranks`
    host: str | None = None
    phase: str | None = None
    location: str | None = None
    checkpoint: str | None = None
    checkpoint_step: int | None = None
    ranks: list[int] = field(default_factory=list)  # at fault
    hosts: list[str] = field(default_factory=list)
    last_step: int | None = None  # where it held for a part of the run, from `step`
    origin: Origin | None = None
    gain: float | None = None  # the share of the steps' time that the remedy would save
    gain_seconds: float | None = None  # in the rest of the run
    gain_cost: float | None = None


def blame(ranks: Sequence[Rank], headline: str, evidence: list[str], advice: str | None, **details: Any) -> Finding:
    """A finding that names these ranks, and their hosts, as the cause. There may be none."""
    return blame_numbers(hosts_of(ranks), headline, evidence, advice, **details)


def blame_numbers(
    hosts: Mapping[int, str], headline: str, evidence: list[str], advice: str | None, **details: Any
) -> Finding:
    """For ranks that may have no record."""
    first: dict[str, Any] = {"rank": min(hosts), "host": hosts[min(hosts)]} if hosts else {}
    return Finding(headline, evidence, advice, ranks=sorted(hosts), hosts=sorted({*hosts.values()}), **first | details)


def hosts_of(ranks: Iterable[Rank]) -> dict[int, str]:
    return {rank.number: rank.header.host for rank in ranks}


def rank_and_host(*ranks: Rank) -> str:
    return in_words(hosts_of(ranks))


def in_words(hosts: Mapping[int, str]) -> str:
    names = sorted({*hosts.values()})
    return f"{numbers_in_words(hosts)} ({', '.join(names[:_NAMED_HOSTS])}{' and more' * (len(names) > _NAMED_HOSTS)})"


def in_common(values: Iterable[_Value]) -> _Value | None:
    """The value, if they are all the same."""
    distinct = set(values)
    return distinct.pop() if len(distinct) == 1 else None
