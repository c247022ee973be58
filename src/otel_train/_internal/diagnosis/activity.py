"""What each rank is doing now, or was when the run ended. The checks for hangs and endings all start from here.

That is the rank's own word, from `core/stalls/activity.py`. This adds what a rank can't say: that it has fallen silent,
and that it must be waiting, since it has issued more collectives than a peer.
"""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from otel_train._internal.core.stalls.activity import NAMES, Name, activity_of, has_lasted
from otel_train._internal.core.stalls.peer_waits import Collective
from otel_train._internal.host.endings import PEER_ERRORS
from otel_train._internal.host.stacks import users_line
from otel_train._internal.records.ranks import CLOCK_SKEW_SECONDS, Rank
from otel_train._internal.records.runs import RecordedRun, numbers_in_words
from otel_train._internal.schema import catalog, thresholds
from otel_train._internal.schema.record_format import Event, Standstill, report_interval
from otel_train._internal.util.wording import duration

State = Name | Literal["silent", "completed"]
_LATE_SECONDS = 2.5  # a line may come this much after it is due
IN_A_COLLECTIVE = re.compile(r"torch[/\\](nn[/\\]parallel[/\\])?distributed|distributed_c10d")
_DYING_SECONDS = 5.0  # from the error that ends a standstill to the rank's end


class Abort(NamedTuple):
    """A death by SIGABRT."""

    at: float
    by_library: bool  # from a thread of its own, as a watchdog's, or inside a collective
    in_collective: bool


@dataclass(frozen=True)
class Activity:
    rank: Rank
    state: State
    still: Standstill | None
    seconds: float  # that it has been so
    stall: Event | None  # its own, that has not ended
    abort: Abort | None = None
    is_behind: bool = False  # a peer has issued a collective that this rank has not

    @property
    def may_wait(self) -> bool:
        """It stands still, and can't tell whether that is for another rank."""
        return self.state in ("busy", "idle", "stalled") and self.still is not None and self.still.waiting is None

    @property
    def is_excused(self) -> bool:
        return self.state == "busy" and self.still is not None and self.still.excused

    @property
    def gave_up(self) -> bool:
        """A timeout, or a peer's death, has ended its wait."""
        return (self.state == "waiting" or self.may_wait) and (self.abort is not None or is_victim(self.rank))

    @property
    def is_long(self) -> bool:
        return self.still is not None and has_lasted(self.seconds, self.still.threshold)

    @property
    def waits_long(self) -> bool:
        return self.state == "waiting" and self.is_long

    @property
    def is_held_up(self) -> bool:
        return self.waits_long or self.stall is not None or (self.may_wait and self.is_long)

    @property
    def phase(self) -> str | None:
        if self.state == "silent":
            return None
        if self.stall is not None and self.state == "stalled":
            return str(self.stall.attributes.get(catalog.PHASE_NAME))
        return self.still.phase if self.still else None

    @property
    def step(self) -> int:
        """The one under way; after its loop, or where that is not known, the last that it finished."""
        if self.stall is not None and self.state == "stalled":
            return self.stall.step
        return self.still.step if self.still and not self.still.left_loop else self.rank.latest.step

    @property
    def location(self) -> str | None:
        if self.stall is not None and self.state == "stalled":
            return users_line(str(self.stall.attributes.get(catalog.STACK)))
        return self.still.location if self.still and self.state != "silent" else None

    @property
    def collective(self) -> Collective | None:
        still = self.still
        known = still is not None and (still.waiting or still.collective or still.sequence is not None)
        return Collective(still.collective, still.group, still.sequence) if still and known else None

    def describe(self) -> str:
        if self.state in ("silent", "completed"):
            return self.state
        if self.still is None and self.state == "busy":
            return "making progress" if self.rank.state == "running" else self.rank.state
        after_loop = self.still is not None and self.still.left_loop
        where = "after the loop" if after_loop else f"in phase {self.phase}"
        text = f"{self.state} {where}"
        if self.state == "waiting":
            is_seen = self.still is not None and self.still.waiting
            text = (
                f"waiting in {self.collective}, {where}" if is_seen else f"waiting for a rank that is behind, {where}"
            )
        return text + f", at {self.location}" * bool(self.location)


@dataclass(frozen=True)
class RankGroup:
    """The fields are keys of `--json`, so they can't be renamed."""

    ranks: list[int]
    state: str
    phase: str | None
    collective: str | None
    location: str | None
    text: str


def activities(run: RecordedRun) -> list[Activity]:
    said = _by_progress([_by_own_word(rank) for rank in run.ranks])
    last = max(said, key=lambda each: each.rank.ended)
    return [_unless_silent(each, last) for each in said]


def is_victim(rank: Rank) -> bool:
    return rank.end is not None and rank.state == "failed" and bool(rank.end.by_peer or rank.end.error in PEER_ERRORS)


def groups(found: list[Activity]) -> list[RankGroup]:
    """The smallest first, since the cause is usually there."""
    alike: defaultdict[str, list[Activity]] = defaultdict(list)
    for each in found:
        alike[each.describe()].append(each)
    made = []
    for text, (first, *rest) in alike.items():
        numbers = [each.rank.number for each in (first, *rest)]
        collective = first.collective.name if first.collective and first.state == "waiting" else None
        text = f"{numbers_in_words(numbers).capitalize()}: {text}"
        made.append(RankGroup(numbers, first.state, first.phase, collective, first.location, text))
    return sorted(made, key=lambda group: len(group.ranks))


def timeout_in_words(gave_up: list[Activity]) -> str:
    who = numbers_in_words(each.rank.number for each in gave_up).capitalize()
    how = "SIGABRT, as from NCCL's watchdog" if any(each.abort for each in gave_up) else "an error"
    return f"{who} waited {duration(min(each.seconds for each in gave_up))}, until a collective's timeout: {how}"


def wrote_until(rank: Rank, other: Rank) -> float:
    """The latest that a rank can have been alive without writing again, by the other's clock."""
    skew = 0.0 if rank.header.host == other.header.host else CLOCK_SKEW_SECONDS
    return rank.ended + report_interval(rank.elapsed) + _LATE_SECONDS + skew


def _by_own_word(rank: Rank) -> Activity:
    if rank.state == "completed":
        return Activity(rank, "completed", None, 0.0, None)
    (still, seconds), stall = _standstill(rank), _unended_stall(rank)
    return Activity(rank, _own_word(still, seconds, stall), still, seconds, stall, _abort(rank))


def _by_progress(found: list[Activity]) -> list[Activity]:
    """A rank that is ahead in any group waits. So, then, does one that can't tell and holds up no group."""
    counts = [{group.name: group.issued for group in each.still.groups} if each.still else {} for each in found]
    fewest: dict[str, int] = {}
    most: dict[str, int] = {}
    for name, issued in (pair for own in counts for pair in own.items()):
        fewest[name], most[name] = min(issued, fewest.get(name, issued)), max(issued, most.get(name, issued))
    if fewest == most:
        return found
    judged = []
    for each, own in zip(found, counts, strict=True):
        is_behind = any(issued < most[name] for name, issued in own.items())
        waits = any(issued > fewest[name] for name, issued in own.items()) or (each.may_wait and own and not is_behind)
        judged.append(replace(each, state="waiting" if waits else each.state, is_behind=is_behind))
    return judged


def _unless_silent(said: Activity, last_to_write: Activity) -> Activity:
    rank, last = said.rank, last_to_write.rank
    has_fallen_silent = rank.end is None and last.ended > wrote_until(rank, last) + _patience(said, last_to_write)
    if has_fallen_silent and said.state not in ("stalled", "completed") and not (said.waits_long or said.gave_up):
        return replace(said, state="silent", seconds=last.ended - rank.ended, stall=None)
    return said


def _patience(said: Activity, last_to_write: Activity) -> float:
    """For how long a rank's last word stands."""
    if said.is_excused and said.rank.state == "running":  # a save may hold the interpreter's lock, and so write nothing
        return thresholds.STALL_LONG_SECONDS
    # The ranks of a hung job that is stopped end some seconds apart, and one in its set-up writes no end.
    was_stopped_hanging = said.state == "idle" and last_to_write.waits_long and last_to_write.rank.end is not None
    return thresholds.STOPPING_SECONDS if was_stopped_hanging else 0.0


def _abort(rank: Rank) -> Abort | None:
    if rank.state != "killed" or not (report := rank.crash_report()).startswith("Fatal Python error: Aborted"):
        return None
    header, _, frames = re.split(r"^(?=Current thread|Thread )", report, flags=re.MULTILINE)[-1].partition("\n")
    innermost = next((line for line in frames.splitlines() if "otel_train" not in line), "")
    in_collective = bool(IN_A_COLLECTIVE.search(innermost))
    at = min(max(rank.crashed_at(), rank.ended), wrote_until(rank, rank))  # a copied file has a later time
    return Abort(at, in_collective or not header.startswith("Current"), in_collective)


def _own_word(still: Standstill | None, seconds: float, stall: Event | None) -> Name:
    """Older records have none. It is also out of date if a stall ended just before the run, or was found afterwards."""
    if still and still.activity in NAMES and (still.activity == "stalled") == (stall is not None):
        return still.activity
    return activity_of(
        waiting=bool(still and still.waiting),
        stalled=stall is not None,
        excused=bool(still and still.excused),
        is_long=still is not None and has_lasted(seconds, still.threshold),
    )


def _standstill(rank: Rank) -> tuple[Standstill | None, float]:
    """For a rank that has ended, a long one just before that counts: the error or the signal may have ended it."""
    lines = list(rank.standstills)
    ends = [*(each.since for each in lines[1:]), rank.elapsed] if lines else []
    lasted = [(each, end - each.since, end) for each, end in zip(lines, ends, strict=True) if each.phase is not None]
    for still, seconds, end in reversed(lasted if rank.state != "running" else []):
        ended_in_it = rank.elapsed - end < _DYING_SECONDS and rank.latest.step <= still.step
        if ended_in_it and has_lasted(seconds, still.threshold):
            return still, seconds
    return lasted[-1][:2] if lines and lines[-1].phase is not None else (None, 0.0)


def _unended_stall(rank: Rank) -> Event | None:
    if not (stalls := rank.events(catalog.STALL_EVENT)):
        return None
    stall = stalls[-1]
    # The error that ends a hang resets the idle time, so for a rank that has ended the step number decides.
    in_setup = stall.attributes.get(catalog.PHASE_NAME) == "startup"
    ended_in_it = rank.state != "running" and rank.latest.step < stall.step and not in_setup
    return stall if ended_in_it or rank.latest.time - rank.latest.idle < stall.time - 0.1 else None
