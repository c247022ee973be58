"""Which ranks ended a run. When one dies its peers fail or are stopped, and they are the ones that report an end."""

from __future__ import annotations

from typing import NamedTuple

from otel_train._internal.diagnosis.activity import Activity, activities, is_victim, wrote_until
from otel_train._internal.host.endings import LIBRARY_ERRORS
from otel_train._internal.records.ranks import Rank
from otel_train._internal.records.runs import RecordedRun
from otel_train._internal.schema import catalog, thresholds

_AFTER_SECONDS = 0.5


class Cause(NamedTuple):
    state: str
    ended: list[Rank]  # the first to end so
    at_fault: bool  # False where that is the whole job, or they may be another's victims
    after_a_hang: bool = False


def first_to_stop(run: RecordedRun) -> Cause | None:
    if any(rank.end and rank.end.timed_out for rank in run.ranks):  # the rest may have failed or been killed for it
        return Cause("timed_out", run.ranks, False)
    found = activities(run)
    failed = [rank for rank in run.ranks if rank.state == "failed"]
    stopped = [rank for rank in run.ranks if rank.state == "interrupted"]
    dead = [each for each in found if each.rank.state == "killed" and not each.rank.may_have_lost_its_end()]
    if stopped and not failed:  # a rank that is only setting up may have no signal handler yet
        dead = [each for each in dead if each.state == "silent" or not each.rank.is_slow_start]
    if not (failed or dead):
        return Cause("interrupted", stopped, run.world_size == 1) if stopped else None
    suspects = [each.rank for each in found if each.rank in failed and not is_victim(each.rank) and not _waited(each)]
    own = [rank for rank in suspects if rank.end and rank.end.error not in LIBRARY_ERRORS]
    own = [rank for rank in failed if rank.end and rank.end.loader_worker] or own
    aborted = [each.rank for each in dead if each.gave_up]
    died = _died_first(dead, failed + stopped)
    if own or (suspects and (not died or len(suspects) + len(stopped) < len(died))):
        ended, state = own or suspects, "failed"
        at_fault = bool(own) or len(suspects) == 1
    elif died:
        ended, state = died, "killed"
        at_fault = not suspects or len(died) < len(failed) + len(stopped)
    elif stopped and not any(rank.ended < stopped[0].ended for rank in failed + aborted):
        return Cause("interrupted", stopped, False)
    else:
        ended, state, at_fault = failed or [each.rank for each in dead], "failed" if failed else "killed", False
    hung = _hung_first(found, ended, state)
    at_fault = at_fault and not aborted_by_gloo(found, ended)
    return Cause(state, ended, run.world_size == 1 or (at_fault and not hung and len(ended) < run.world_size), hung)


def aborted_by_gloo(found: list[Activity], ended: list[Rank]) -> bool:
    """Gloo aborts the rank that receives more than it expected, whichever rank had the wrong size."""
    ended_ones = set(ended)
    theirs = (each for each in found if each.rank in ended_ones)
    on_cpus = len(found) > 1 and all(rank.info(catalog.DEVICE_NAME) == "cpu" for rank in ended)
    return on_cpus and all(each.abort and each.abort.in_collective for each in theirs)


def _waited(each: Activity) -> bool:
    """So the way in which it ended is no fault of its own."""
    return each.waits_long or each.gave_up


def _died_first(dead: list[Activity], ended: list[Rank]) -> list[Rank]:
    """Not those that were still writing after another had ended, or that were killed while they waited."""
    first_end = min((rank.ended for rank in ended), default=float("inf"))
    early = [each for each in dead if not _waited(each) and each.rank.ended < first_end + _AFTER_SECONDS]
    # A watchdog aborts the peers of a rank that has died, and also a rank whose own GPU has failed.
    aborted = [each for each in early if each.abort and each.abort.by_library]
    others = [each for each in early if not (each.abort and each.abort.by_library)]
    if aborted and others:
        first_abort = min(aborted, key=lambda each: each.abort.at if each.abort else 0.0)
        at = first_abort.abort.at if first_abort.abort else 0.0
        if len(aborted) > len(others) or any(wrote_until(each.rank, first_abort.rank) < at for each in others):
            early = others
        elif len(aborted) == len(others):
            return [each.rank for each in early]
    crashed = [each for each in early if each.rank.crash_report()]
    return [each.rank for each in crashed or [each for each in early if each.state == "silent"] or early]


def _hung_first(found: list[Activity], ended: list[Rank], state: str) -> bool:
    """Whether the job was already hanging, so that this ending is only how somebody got rid of it."""
    ended_ones = set(ended)
    theirs, others = [each for each in found if each.rank in ended_ones], [e for e in found if e.rank not in ended_ones]
    if any(each.stall or _waited(each) for each in theirs):
        return True
    if state == "failed" or any(each.rank.crash_report() for each in theirs):
        return False
    if any(each.state != "silent" for each in theirs):  # they were there until the end
        return any(each.waits_long or each.stall or (each.gave_up and each.is_long) for each in others)
    # A dead rank's connections close, and its launcher notices. A frozen one keeps its peers waiting.
    is_gone = all(each.rank.is_alive is False for each in theirs) and any(e.rank.state == "running" for e in others)
    noticed = any(is_victim(each.rank) and not (each.waits_long or each.stall) for each in others)
    return not (is_gone or noticed or _seen_to_die(theirs, others)) and any(each.is_held_up for each in others)


def _seen_to_die(theirs: list[Activity], others: list[Activity]) -> bool:
    """On a GPU the peers wait for a while. One on the same machine knows, and otherwise their watchdog acts soon."""
    hosts = {each.rank.header.host for each in theirs}
    said = {each.still.neighbour_gone for each in others if each.still and each.rank.header.host in hosts} - {None}
    if said:
        return False not in said
    soon = min(each.rank.ended for each in theirs) + thresholds.ABORT_AFTER_DEATH_SECONDS
    return any(each.abort and each.abort.at < soon for each in others)
