"""Checks for the ways in which a run ends early."""

from __future__ import annotations

import re

from otel_train._internal.core.health.judgements import is_plan_certain, is_well_short
from otel_train._internal.diagnosis.activity import activities, is_victim, timeout_in_words
from otel_train._internal.diagnosis.causes import Cause, first_to_stop
from otel_train._internal.diagnosis.findings import Finding, blame, blame_numbers, in_common, in_words, rank_and_host
from otel_train._internal.diagnosis.speed import memory
from otel_train._internal.host.stacks import users_line
from otel_train._internal.records.ranks import Rank
from otel_train._internal.records.runs import RecordedRun, ranks_in_words
from otel_train._internal.schema import catalog
from otel_train._internal.schema.settings import HUNG_ERROR, variable
from otel_train._internal.util.redaction import redacted_path
from otel_train._internal.util.wording import duration, number

_EARLY_ENDS = "failed", "killed", "interrupted"
_CTRL_C = "KeyboardInterrupt", "SIGINT"
_SHOWN_FRAMES = 8
_OURS = "otel_train/_internal/"
_MEMORY_EVIDENCE = {
    catalog.MEMORY_ALLOCATED: "Tensors held {} GiB",
    catalog.MEMORY_RESERVED: "The allocator held {} GiB",
    catalog.PROCESS_MEMORY: "The process held {} GiB of the host's memory",
}
_KILLED_ADVICE = "Look in the scheduler's log and in dmesg for a time limit, the out-of-memory killer or a lost node."
_WORKER_ADVICE = {
    "SIGKILL": "Look in dmesg for the out-of-memory killer. If it struck, use fewer workers or ask for more memory.",
    "SIGBUS": "Shared memory has probably run out. Give the job a larger /dev/shm, or use fewer workers.",
    "killed by": "Unless the signal was sent by hand, look at the dataset's native code. num_workers=0 shows the line.",
    "timeout ran out": "Look at the storage. If batches are just slow, raise the DataLoader's timeout.",
}


def out_of_memory(run: RecordedRun) -> Finding | None:
    """Only where it ended the run. An error that the script caught is just listed as an anomaly."""
    fatal = [
        (rank, event)
        for rank, event in run.events(catalog.OUT_OF_MEMORY_EVENT)
        if rank.state not in ("completed", "running", "unknown") and not is_victim(rank)
        if rank.latest.step < event.step or (rank.state == "failed" and rank.latest.step == event.step)
    ]
    if not fatal:
        return None
    (rank, event), ranks = fatal[0], list(dict.fromkeys(rank for rank, _ in fatal))
    evidence = [str(event.attributes.get(catalog.MESSAGE) or event.text)]
    for metric, words in _MEMORY_EVIDENCE.items():
        if isinstance(held := event.attributes.get(metric.name), int):
            evidence.append(words.format(number(held / 2**30)))
    advice = "Halve the batch and accumulate gradients, or turn on activation checkpointing."
    if rank.latest.steps > 100:
        advice = f"Earlier steps fitted, so look for a very long batch, or tensors kept across steps. {advice}"
    evidence += memory.at_the_failure(event.attributes)
    if cause := memory.why_it_failed(evidence[0]):
        evidence, advice = [*evidence, cause[0]], cause[1] or advice
    headline = f"Out of memory at step {event.step:,} on {rank_and_host(*ranks)}"
    named = [] if len(ranks) == run.world_size > 1 else ranks
    return blame(named, headline, evidence, advice, step=event.step, phase=_phase(rank))


def failed(run: RecordedRun) -> Finding | None:
    if not (cause := _cause(run, "failed")) or not (end := cause.ended[0].end):
        return None
    text = f"It ended with {end.error}" + f" and exit code {end.exit_code}" * (end.exit_code is not None)
    if end.error == HUNG_ERROR:
        return _finding(
            run, cause, "Failed", [f"{text}, since {variable('end_hung_after')} had passed"], "Find out why it hung."
        )
    if cause.after_a_hang and (timeout := _timeout(run, cause)):
        return timeout
    if is_victim(cause.ended[0]):
        text = f"{text}, which only says that another rank was gone or late"
        if (absent := run.absent_ranks()) and not run.step and not cause.after_a_hang:
            evidence = ["It has left no record", f"{ranks_in_words(cause.ended).capitalize()} then failed"]
            headline = f"Failed before the first step on {in_words(absent)}"
            return blame_numbers(absent, headline, evidence, "Read that process's stderr.", step=0, phase="startup")
        return _finding(run, cause, "Failed", [text], "Look for a rank with no record, and at the network.")
    phase, location = in_common(map(_phase, cause.ended)), in_common(r.end.location for r in cause.ended if r.end)
    evidence, advice = [f"At {location}"] * bool(location) + [text], "Read the traceback on that process's stderr."
    if worker := end.loader_worker:
        whose = f"On rank {cause.ended[0].number}, {worker}" if cause.ended[1:] else worker[0].upper() + worker[1:]
        evidence[-1] = whose
        advice = next((words for sign, words in _WORKER_ADVICE.items() if sign in worker), advice)
    return _finding(run, cause, "Failed", evidence, advice, phase=phase, location=location)


def killed(run: RecordedRun) -> Finding | None:
    if not (cause := _cause(run, "killed")):
        return None
    if cause.after_a_hang and (timeout := _timeout(run, cause)):
        return timeout
    rank = cause.ended[0]
    if crash := _crash(rank):
        signal, frames = crash
        location = users_line("\n".join(frames))
        evidence = [f"It crashed: {signal}", *(frame.strip() for frame in frames[-_SHOWN_FRAMES:])]
        advice = "Look at the native code that the last line calls, and in dmesg for a GPU's or the memory's errors."
        return _finding(run, cause, "Crashed", evidence, advice, location=location)
    evidence = [f"Its record stops after {duration(rank.elapsed)} with no end, as after SIGKILL"]
    return _finding(run, cause, "Killed", evidence, _KILLED_ADVICE)


def timed_out(run: RecordedRun) -> Finding | None:
    if not (cause := _cause(run, "timed_out")):
        return None
    advice = "Resume it. Ask for more time, or save shortly before the limit."
    text = f"Slurm's time limit ended it after {duration(run.elapsed)}"
    return _finding(run, cause._replace(state="interrupted"), "Timed out", [text], advice)


def preempted(run: RecordedRun) -> Finding | None:
    if not (cause := _cause(run, "interrupted")) or not (end := cause.ended[0].end) or end.error in _CTRL_C:
        return None
    text = f"{end.error} stopped it after {duration(end.time)}, as a scheduler or `kill` would"
    advice = "Resume it. To lose less, save more often, or from a handler of that signal."
    return _finding(run, cause, "Preempted", [text], advice)


def interrupted(run: RecordedRun) -> Finding | None:
    if not (cause := _cause(run, "interrupted")) or not (end := cause.ended[0].end) or end.error not in _CTRL_C:
        return None
    return _finding(run, cause, "Interrupted", ["Ctrl-C stopped it"], None)


def stopped_early(run: RecordedRun) -> Finding | None:
    planned, end = _certain_plan(run), run.lead.end
    if (
        not planned
        or not end
        or run.state != "completed"
        or any(rank.is_cut for rank in run.ranks)
        or any(rank.end and rank.end.stop_reason for rank in run.ranks)
    ):
        return None
    if not is_well_short(run.step, planned):
        return None
    cause = (
        "`sys.exit(0)` was called inside the loop" if end.in_loop else "It ended cleanly, and no trainer gave a reason"
    )
    advice = "Look for an exit, a break or data that runs out. If the stop was intended, correct the planned steps."
    return Finding(f"Stopped early, after step {run.step:,} of {planned:,}", [cause], advice, step=run.step)


def why_plan_is_unchecked(run: RecordedRun) -> str | None:
    if run.state == "running":
        return "it is still running"
    return None if _certain_plan(run) else "its planned steps are not known for certain"


def _certain_plan(run: RecordedRun) -> int | None:
    lead = run.lead
    source = str(lead.info(catalog.filled(catalog.SOURCE, "planned_steps")))
    is_certain = is_plan_certain(source, lead.end is not None and lead.end.in_loop)
    return int(lead.value(catalog.PLANNED_STEPS) or 0) if is_certain else None


def _timeout(run: RecordedRun, cause: Cause) -> Finding | None:
    ended = set(cause.ended)
    if not (gave_up := [each for each in activities(run) if each.gave_up and each.rank in ended]):
        return None
    headline = f"A collective timed out after step {run.step:,}"
    return Finding(headline, [timeout_in_words(gave_up)], "Find out why it hung.", step=run.step)


def _cause(run: RecordedRun, state: str) -> Cause | None:
    cause = first_to_stop(run)
    return cause if cause and cause.state == state else None


def _phase(rank: Rank) -> str | None:
    return (rank.end and rank.end.phase) or (None if rank.latest.steps else "startup")


def _crash(rank: Rank) -> tuple[str, list[str]] | None:
    """The signal's description and one thread's frames, the innermost last."""
    first, *threads = re.split(r"^(?=Current thread|Thread )", rank.crash_report(), flags=re.MULTILINE)
    if not first.strip():
        return None
    # Where a native thread crashed, none is the current one. The main thread is the last.
    stack = next((each for each in threads if each.startswith("Current")), threads[-1] if threads else "")
    frames = [redacted_path(line) for line in stack.splitlines() if line.startswith("  File") and _OURS not in line]
    return first.strip().splitlines()[0].removeprefix("Fatal Python error: "), frames[::-1]


def _finding(
    run: RecordedRun, cause: Cause, verb: str, evidence: list[str], advice: str | None, **details: str | None
) -> Finding:
    """Adds what happened to the other ranks."""
    first = set(cause.ended)
    evidence += [f"Before that, {event.text}" for event in cause.ended[0].events(catalog.MEMORY_GROWTH_EVENT)]
    # A killed rank's record may lack its last seconds, and its peers got no further than it did.
    step = cause.ended[0].latest.step if cause.state == "failed" else run.step
    headline = f"{verb} after step {step:,}" if step or cause.state == "killed" else f"{verb} before the first step"
    if run.world_size > 1 and cause.state != "interrupted":
        everyone = len(first) == run.world_size
        headline += f" on {rank_and_host(*cause.ended)}" if cause.at_fault else " on every rank" * everyone
        evidence += [f"{cause.state.capitalize()}: {ranks_in_words(first)}"] * (not cause.at_fault and not everyone)
    aborted = {each.rank for each in activities(run) if each.abort} - first
    evidence += [f"Then aborted, as by NCCL's watchdog: {ranks_in_words(aborted)}"] if aborted else []
    listed = first | aborted
    for state in _EARLY_ENDS:
        if others := [other for other in run.ranks if other not in listed and other.state == state]:
            evidence.append(f"{'Also ' if state == cause.state else 'Then '}{state}: {ranks_in_words(others)}")
    return blame(cause.ended if cause.at_fault else [], headline, evidence, advice, step=step, **details)
