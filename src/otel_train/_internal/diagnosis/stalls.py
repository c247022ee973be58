"""Checks for a run that has stopped making progress, now or earlier."""

from __future__ import annotations

import re
from collections import Counter

from otel_train._internal.diagnosis.endings import first_to_stop
from otel_train._internal.diagnosis.findings import Finding, blame, rank_and_host
from otel_train._internal.records.arithmetic import ratio
from otel_train._internal.records.ranks import Rank
from otel_train._internal.records.runs import RecordedRun, ranks_in_words
from otel_train._internal.schema import catalog, thresholds
from otel_train._internal.schema.record_format import Event
from otel_train._internal.util.wording import counted, duration, share

_FRAME = re.compile(r'^ *File "(.*)", line (\d+), in (.*)$', re.MULTILINE)
_LIBRARY = re.compile(r"[/\\](site-packages|dist-packages|lib[/\\]python[\d.]+)[/\\]|^<frozen")
_IN_A_COLLECTIVE = re.compile(r"torch[/\\]distributed[/\\]|distributed_c10d")
_ADVICE = {
    "data": "Look at the storage and the loader's workers. With num_workers=0 the stack reaches into the dataset.",
    "backward": "Ranks wait for each other here. Look for one that has died, skipped a step or run out of data.",
    "checkpoint": "Look at the file system. If saves are just slow, raise OTEL_TRAIN_CHECKPOINT_TIMEOUT.",
}
_SILENT_ADVICE = "See whether it is suspended, or whether the record's disk is full. Else take its stack with py-spy."
_GENERAL_ADVICE = "See what that line waits for. If it is just slow, raise OTEL_TRAIN_STALL_TIMEOUT."


def hang(run: RecordedRun) -> Finding | None:
    """A stall that is still going on, or that the run ended in."""
    return None if _crashed_first(run) else _hang(run)


def hang_after_a_crash(run: RecordedRun) -> Finding | None:
    """The same, where the ranks hang only because one of them has died."""
    return _hang(run) if _crashed_first(run) else None


def past_stalls(run: RecordedRun) -> Finding | None:
    """Stalls that are over, but took much of the run."""
    worst = max(run.ranks, key=lambda rank: rank.latest.stalled)
    part, stalls = ratio(worst.latest.stalled, worst.elapsed) or 0.0, run.events(catalog.STALL_EVENT)
    if not stalls or part < thresholds.STALLED_SHARE or _hang(run):
        return None
    (step, _), *_ = Counter(stall.step for _, stall in stalls).most_common(1)
    rank, stall = _likeliest_cause([pair for pair in stalls if pair[1].step == step])
    times = counted(max(1, len(worst.events(catalog.STALL_EVENT)) + worst.repeats[stall.name]), "stall")
    return _finding(rank, stall, [f"{times} took {duration(worst.latest.stalled)}, {share(part)} of the run"])


def _crashed_first(run: RecordedRun) -> bool:
    """A rank that had stalled before it died was probably killed for hanging, so the hang is the cause."""
    crashed = first_to_stop(run, "failed", "killed")
    return crashed is not None and not crashed.events(catalog.STALL_EVENT)


def _hang(run: RecordedRun) -> Finding | None:
    latest = [(rank, stalls[-1]) for rank in run.ranks if (stalls := rank.events(catalog.STALL_EVENT))]
    if stuck := [(rank, stall) for rank, stall in latest if _never_ended(rank, stall)]:
        rank, stall = _likeliest_cause(stuck)
        waited = max(rank.latest.idle, _idle_seconds(stall) + rank.elapsed - stall.time)
        state = "and counting" if rank.state == "running" else "when the run ended"
        evidence = [f"No progress for {duration(waited)} {state}"]
        if others := [other for other, _ in stuck if other is not rank]:
            evidence.append(f"Also stalled, perhaps in waiting for it: {ranks_in_words(others)}")
        return _finding(rank, stall, evidence)
    for rank in run.ranks:
        if rank.state == "running" and rank.silence > thresholds.SILENT_SECONDS:
            evidence = [f"The process is there, but has written nothing for {duration(rank.silence)}"]
            headline = f"Stalled after step {rank.latest.step:,} on {rank_and_host(rank)}"
            return blame(rank, headline, evidence, _SILENT_ADVICE, step=rank.latest.step)
    return None


def _never_ended(rank: Rank, stall: Event) -> bool:
    # The error that ends a hang resets the idle time, so for a rank that has ended the step number decides.
    ended_in_it = rank.state not in ("running", "completed") and rank.latest.step < stall.step
    return ended_in_it or (rank.state != "completed" and rank.latest.time - rank.latest.idle < stall.time - 0.1)


def _idle_seconds(stall: Event) -> float:
    idle = stall.attributes.get(catalog.IDLE_TIME.name)
    return idle if isinstance(idle, float) and 0 < idle < 1e9 else 0.0


def _likeliest_cause(stalls: list[tuple[Rank, Event]]) -> tuple[Rank, Event]:
    """Prefers a rank that is not waiting for its peers, then the line with the fewest ranks, then phase `data`."""
    ranks_at = Counter(_location(stall) for _, stall in stalls)

    def order(stall: Event) -> tuple[bool, int, bool]:
        phase, innermost = stall.attributes.get(catalog.PHASE_NAME), str(stall.attributes.get(catalog.STACK))[-200:]
        waits = phase == "backward" or bool(_IN_A_COLLECTIVE.search(innermost))
        return waits, ranks_at[_location(stall)], phase != "data"

    return min(stalls, key=lambda pair: order(pair[1]))


def _location(stall: Event) -> str | None:
    """The innermost frame that is in the user's code, and not in a library."""
    frames = _FRAME.findall(str(stall.attributes.get(catalog.STACK))[-30_000:])
    own = [frame for frame in frames if not _LIBRARY.search(frame[0])] or frames
    return "{}:{}, in {}".format(*own[-1]) if own else None


def _finding(rank: Rank, stall: Event, evidence: list[str]) -> Finding:
    phase, location = str(stall.attributes.get(catalog.PHASE_NAME)), _location(stall)
    evidence.insert(0, f"At {location}" if location else "No stack was taken: the whole process was held up")
    headline = f"Stalled at step {stall.step:,} on {rank_and_host(rank)}, in phase {phase}"
    advice = _ADVICE.get(phase, _GENERAL_ADVICE)
    return blame(rank, headline, evidence, advice, step=stall.step, phase=phase, location=location)
