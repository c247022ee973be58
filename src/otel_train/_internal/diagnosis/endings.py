"""Checks for the ways in which a run ends early."""

from __future__ import annotations

from dataclasses import replace

from otel_train._internal.diagnosis.checkpoints import last_good_checkpoint, path_and_step
from otel_train._internal.diagnosis.findings import Finding, blame, rank_and_host
from otel_train._internal.records.ranks import Rank
from otel_train._internal.records.runs import RecordedRun, ranks_in_words
from otel_train._internal.schema import catalog
from otel_train._internal.util.wording import counted, duration, number

_EARLY_ENDS = "failed", "killed", "interrupted"
_CTRL_C = "KeyboardInterrupt", "SIGINT"
_MEMORY_EVIDENCE = {
    catalog.MEMORY_ALLOCATED: "Tensors held {} GiB",
    catalog.MEMORY_RESERVED: "The allocator held {} GiB",
    catalog.PROCESS_MEMORY: "The process held {} GiB of the host's memory",
}


def out_of_memory(run: RecordedRun) -> Finding | None:
    """Only where it ended the run. An error that the script caught is just listed as an anomaly."""
    for rank, event in run.events(catalog.OUT_OF_MEMORY_EVENT):
        ended_there = rank.latest.step < event.step or (rank.state == "failed" and rank.latest.step == event.step)
        if ended_there and rank.state not in ("completed", "running"):
            evidence = [str(event.attributes.get(catalog.MESSAGE) or event.text)]
            for metric, words in _MEMORY_EVIDENCE.items():
                if isinstance(held := event.attributes.get(metric.name), int):
                    evidence.append(words.format(number(held / 2**30)))
            advice = "Halve the batch and accumulate gradients, or turn on activation checkpointing."
            if rank.latest.steps > 100:
                advice = f"It ran for a while, so look for an unusually long batch, or tensors that are kept. {advice}"
            headline = f"Out of memory at step {event.step:,} on {rank_and_host(rank)}"
            return blame(rank, headline, evidence, advice, step=event.step)
    return None


def failed(run: RecordedRun) -> Finding | None:
    if not (rank := first_to_stop(run, "failed")) or not rank.end:
        return None
    code = rank.end.exit_code
    cause = f"It ended with {rank.end.error}" + f" and exit code {code}" * (code is not None)
    return _finding(run, rank, f"Failed {_where(run, rank)}", cause, "Read the traceback on that process's stderr.")


def killed(run: RecordedRun) -> Finding | None:
    if not (rank := first_to_stop(run, "killed")):
        return None
    cause = f"Its record stops after {duration(rank.elapsed)} without reporting an end, as after SIGKILL or a crash"
    advice = "Look in the scheduler's log and in dmesg for a time limit, the out-of-memory killer or a lost node."
    return _finding(run, rank, f"Killed {_where(run, rank)}", cause, advice)


def preempted(run: RecordedRun) -> Finding | None:
    if not (rank := first_to_stop(run, "interrupted")) or not rank.end or rank.end.error in _CTRL_C:
        return None
    cause = f"{rank.end.error} stopped it after {duration(rank.elapsed)}, as a scheduler or `kill` would"
    advice = "Resume it. To lose less, save more often, or from a handler of that signal."
    return _finding(run, rank, f"Preempted after step {run.step:,}", cause, advice)


def interrupted(run: RecordedRun) -> Finding | None:
    if not (rank := first_to_stop(run, "interrupted")) or not rank.end or rank.end.error not in _CTRL_C:
        return None
    return _finding(run, rank, f"Interrupted {_where(run, rank)}", "Ctrl-C stopped it", None)


def first_to_stop(run: RecordedRun, *states: str) -> Rank | None:
    """The rank that ended the run, if it ended in one of these states. Its launcher then interrupts the others."""
    stopped = [rank for rank in run.ranks if rank.state in _EARLY_ENDS]
    first = min(stopped, key=lambda rank: (rank.state == "interrupted", rank.ended), default=None)
    return first if first and first.state in states else None


def _where(run: RecordedRun, rank: Rank) -> str:
    return f"after step {rank.latest.step:,}" + f" on {rank_and_host(rank)}" * (run.world_size > 1)


def _finding(run: RecordedRun, rank: Rank, headline: str, cause: str, advice: str | None) -> Finding:
    """Adds what happened to the other ranks, and where to resume from."""
    evidence = [cause]
    for state in _EARLY_ENDS:
        if others := [other for other in run.ranks if other is not rank and other.state == state]:
            evidence.append(f"{'Also ' if state == rank.state else 'Then '}{state}: {ranks_in_words(others)}")
    found = blame(rank, headline, evidence, advice, step=rank.latest.step)
    if (good := last_good_checkpoint(run, before=run.step + 2)) and good.step_number >= run.saved_step:
        lost = counted(max(0, run.step - good.step_number), "step")
        evidence.append(f"The last checkpoint is {path_and_step(good)}, with {lost} after it")
        return replace(found, checkpoint=good.path, checkpoint_step=good.step_number)
    if not run.saved_step:
        evidence.append("No checkpoint was saved")
    elif run.saved_step > max((each.step_number for each in run.checkpoints()), default=0):
        evidence.append(f"The last checkpoint is from step {run.saved_step:,}; the record does not have its path")
    return found
