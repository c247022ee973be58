"""Where a run's time and memory go in detail: its lines, its recompilations, its waits, and what a profile shows."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean
from typing import Any

from otel_train._internal.core.speed.lines import UNPLACED
from otel_train._internal.diagnosis.speed import hot_lines, memory
from otel_train._internal.records.runs import RecordedRun
from otel_train._internal.schema import catalog, thresholds
from otel_train._internal.schema.record_format import Attributes
from otel_train._internal.util.wording import counted, duration, share

_SHOWN_WAITS = 8


class Speed:
    def __init__(self, run: RecordedRun) -> None:
        self._run, reading = run, run.lead.reading
        self.lines = hot_lines.of_rank(run.lead)
        self.recompilations = reading.recompilations if reading else None
        self.memory = memory.memory_of(run)
        by_kind: defaultdict[tuple[str | None, str | None], list[float]] = defaultdict(list)
        for rank in run.ranks:
            for collective, group, seconds in rank.reading.peer_waits if rank.reading else ():
                by_kind[collective, group].append(seconds)
        self.waits = sorted(((*kind, fmean(each)) for kind, each in by_kind.items()), key=lambda each: -each[2])

    def as_json(self) -> dict[str, Any]:
        reasons = self.recompilations
        return {
            "hot_lines": [{**place._asdict(), "share": part} for place, part in self.lines],
            "recompilations": None if reasons is None else sum(reasons.values()),
            "recompilation_reasons": [{"reason": why, "count": count} for why, count in (reasons or {}).items()],
            "peer_waits": [dict(zip(("collective", "group", "seconds"), each, strict=True)) for each in self.waits],
            "memory": dataclasses.asdict(self.memory),
        }

    def tables(self) -> Iterator[tuple[str, str, list[list[str]]]]:
        """Each one's id, title and rows. An empty one is left out."""
        whose = f", on rank {self._run.lead.number}" * (self._run.world_size > 1)
        waits = [[duration(seconds), name or "other", group or ""] for name, group, seconds in self.waits]
        reasons = [[counted(count, "time"), why] for why, count in (self.recompilations or {}).items()]
        held = memory.parts_in_words(dataclasses.asdict(self.memory))
        for name, title, rows in (
            ("lines", f"The script's lines, by share of the steps' time{whose}", self._line_rows()),
            ("recompilations", "Recompilations", reasons),
            ("waits", "Waits for other ranks, as the mean of a group's ranks", waits[:_SHOWN_WAITS]),
            ("memory", f"Memory on the {self.memory.where}", [[held]] * bool(held)),
        ):
            if rows:
                yield name, title, rows

    def _line_rows(self) -> list[list[str]]:
        shown = (each for each in self.lines if each.share >= thresholds.HOT_LINE_SHOWN_SHARE)
        rows, sampled = (
            [[share(part), place.phase, str(place)] for place, part in shown],
            hot_lines.sampled(self._run.lead),
        )
        is_known = sampled.seconds >= thresholds.HOT_LINES_MIN_SECONDS
        if (
            is_known
            and (part := sampled.by_place.get(UNPLACED, 0.0) / sampled.seconds) >= thresholds.HOT_LINE_TOLERANCE
        ):
            rows.append([share(part), "", "brief stretches of Python, whose lines could not be told"])
        return rows


def profile_shows(said: Attributes) -> dict[str, Any]:
    """From the attributes of a profile's event."""
    idle = said.get(catalog.PROFILE_IDLE)
    idle = idle if isinstance(idle, int | float) else None
    return {
        "operators": [{"name": name, "share": part} for name, part in _under(said, catalog.PROFILE_OPERATOR).items()],
        "device_idle": idle,
        "syncs": None if idle is None else _under(said, catalog.PROFILE_SYNCS),
    }


def profile_in_words(profile: dict[str, Any]) -> Iterator[str]:
    on_device = profile["device_idle"] is not None
    if operators := ", ".join(f"{each['name']} {share(each['share'])}" for each in profile["operators"]):
        yield f"Largest operators, by their time on the {'device' if on_device else 'CPU'}: {operators}"
    if on_device:
        syncs = ", ".join(f"{count:,} by {name}" for name, count in profile["syncs"].items())
        yield f"The device was idle for {share(profile['device_idle'])} of the time. Syncs: {syncs or 'none'}"


def _under(said: Attributes, template: str) -> dict[str, float]:
    prefix = catalog.filled(template, "")
    named = {name.removeprefix(prefix): value for name, value in said.items() if name.startswith(prefix)}
    return {name: value for name, value in named.items() if isinstance(value, int | float)}
