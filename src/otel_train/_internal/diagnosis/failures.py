"""Findings about a run that went wrong, or ended early."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from otel_train._internal.diagnosis.findings import Finding, place_of
from otel_train._internal.records.overview import ratio
from otel_train._internal.records.ranks import SILENT_SECONDS, Rank
from otel_train._internal.records.runs import RecordedRun, ranks_in_words
from otel_train._internal.schema import catalog
from otel_train._internal.schema.record_format import Checkpoint, Event
from otel_train._internal.util.wording import counted, duration, number, share

STALLED_SHARE = 0.05
BLOWN_UP_FACTOR = 100.0
_LOSSES_TO_JUDGE_BY = 3
_FRAME = re.compile(r'^ *File "(.*)", line (\d+), in (.*)$', re.MULTILINE)
_LIBRARY = re.compile(r"[/\\](site-packages|dist-packages|lib[/\\]python[\d.]+)[/\\]|^<frozen")
_WAITING_FOR_OTHERS = re.compile(r"torch[/\\]distributed[/\\]|distributed_c10d")
_STALL_ADVICE = {
    "data": "Look at the storage and the loader's workers. With num_workers=0 the stack reaches into the dataset.",
    "backward": "Ranks wait for each other here. Look for one that has died, skipped a step or run out of data.",
    "checkpoint": "Look at the file system. If saves are just slow, raise OTEL_TRAIN_CHECKPOINT_TIMEOUT.",
}


def out_of_memory(run: RecordedRun) -> Iterator[Finding]:
    """One that the script caught, and got over, is only an anomaly."""
    for rank, event in run.events(catalog.OUT_OF_MEMORY_EVENT):
        if rank.latest.step < event.step or (rank.state == "failed" and rank.latest.step == event.step):
            if rank.state in ("completed", "running"):
                continue
            evidence = [str(event.attributes.get(catalog.MESSAGE) or event.text)]
            for metric, words in (
                (catalog.MEMORY_ALLOCATED, "Tensors held {} GiB"),
                (catalog.MEMORY_RESERVED, "The allocator held {} GiB"),
                (catalog.PROCESS_MEMORY, "The process held {} GiB of the host's memory"),
            ):
                if isinstance(held := event.attributes.get(metric.name), int):
                    evidence.append(words.format(number(held / 2**30)))
            advice = "Halve the batch and accumulate gradients, or turn on activation checkpointing."
            if rank.latest.steps > 100:
                advice = f"It ran for a while, so look for an unusually long batch, or tensors that are kept. {advice}"
            headline = f"Out of memory at step {event.step:,} on {place_of(rank)}"
            yield Finding("out_of_memory", headline, evidence, advice, event.step, rank.number, rank.header.host)
            return


def divergence(run: RecordedRun) -> Iterator[Finding]:
    if bad := run.events(catalog.NONFINITE_EVENT):
        rank, event = bad[0]
        watched = event.attributes.get(catalog.SCALAR_NAME)
        evidence = [f"{watched or 'The loss'} was {event.attributes.get(catalog.NONFINITE_VALUE)} on {place_of(rank)}"]
        if steps := rank.figure(catalog.NONFINITE_STEPS):
            now = "it is still not finite" if rank.latest.loss is None else f"it is back at {rank.latest.loss:.4g}"
            evidence.append(f"{counted(int(steps), 'step')} had no finite loss; {now}")
        yield _diverged(run, rank, event.step, evidence)
        return
    for rank in run.ranks:
        if found := _blown_up(rank):
            yield _diverged(run, rank, *found)
            return


def _blown_up(rank: Rank) -> tuple[int, list[str]] | None:
    """A loss that has stayed finite, and far above where it was."""
    steps, losses = rank.column("step"), rank.column("loss")
    fresh = (np.diff(steps, prepend=0) > 0) & np.isfinite(losses)
    steps, losses = steps[fresh], losses[fresh]
    if len(losses) < _LOSSES_TO_JUDGE_BY:
        return None
    for spike in rank.events(catalog.SPIKE_EVENT):
        usual, after = spike.attributes.get(catalog.USUAL_LOSS), losses[steps >= spike.step]
        if isinstance(usual, float) and usual > 0 and len(after) >= _LOSSES_TO_JUDGE_BY and after.min() > 2 * usual:
            return spike.step, [f"The loss jumped from about {usual:.4g} and has stayed up, at {losses[-1]:.4g}"]
    first = max((loss for _, loss in rank.early_losses[:_LOSSES_TO_JUDGE_BY]), default=0.0)
    if first > 0 and losses[-_LOSSES_TO_JUDGE_BY:].min() > (limit := BLOWN_UP_FACTOR * first):
        return int(steps[losses > limit][0]), [f"The loss has grown from about {first:.4g} to {losses[-1]:.4g}"]
    return None


def _diverged(run: RecordedRun, rank: Rank, step: int, evidence: list[str]) -> Finding:
    good = last_checkpoint(run, before=step)
    advice = "Lower the learning rate or clip gradients, and look at the batches just before that step."
    if good:
        evidence.append(f"The last good checkpoint is {_named(good)}")
        advice = f"Resume from that checkpoint. {advice}"
    elif any(each.step_number < step for each in run.checkpoints()):
        evidence.append("No good checkpoint is left: the earlier ones failed or have been overwritten")
    else:
        evidence.append("No checkpoint was saved before it")
    found = Finding("diverged", f"Diverged at step {step:,}", evidence, advice, step, rank.number, rank.header.host)
    return replace(found, checkpoint=good.path, checkpoint_step=good.step_number) if good else found


def last_checkpoint(run: RecordedRun, before: int) -> Checkpoint | None:
    """The latest from before that step that is whole, and has not been written over since."""
    resumed_at = run.lead.start_step
    spoilt: set[str | None] = set()
    saves = sorted([*_named_by_events(run), *run.checkpoints()], key=lambda each: each.step_number)
    if saves and _last_saved(run) > saves[-1].step_number:  # a path that was used twice may have been used since
        steps_at = Counter(path for path, _ in {(each.path, each.step_number) for each in saves})
        spoilt = {path for path, count in steps_at.items() if count > 1 and before <= _last_saved(run)}
    for each in reversed(saves):
        if each.operation != "save":
            continue
        if each.error or each.step_number >= before:
            spoilt.add(each.path)
        elif each.path is None or each.path not in spoilt:
            return each
    loads = [each for each in run.lead.checkpoints if each.operation == "load" and each.step_number <= resumed_at]
    if resumed_at and loads and loads[-1].path not in spoilt:
        return Checkpoint(0, 0, step_number=resumed_at, path=loads[-1].path)
    return None


def _named_by_events(run: RecordedRun) -> Iterator[Checkpoint]:
    """The event of a non-finite value has the last good one, whose own line may have been past the record's budget."""
    for _, event in run.events(catalog.NONFINITE_EVENT):
        step, path = event.attributes.get(catalog.CHECKPOINT_STEP), event.attributes.get(catalog.PATH)
        if type(step) is int and 0 <= step <= event.step and type(path) is str:
            yield Checkpoint(0, 0, step_number=step, path=path)


def _last_saved(run: RecordedRun) -> int:
    return max(rank.latest.saved_step or 0 for rank in run.ranks)


def _named(checkpoint: Checkpoint) -> str:
    return f"{f'{checkpoint.path}, ' if checkpoint.path else ''}from step {checkpoint.step_number:,}"


def hang(run: RecordedRun) -> Iterator[Finding]:
    """A stall that is going on, or that the run ended in."""
    latest = [(rank, stalls[-1]) for rank in run.ranks if (stalls := rank.events(catalog.STALL_EVENT))]
    if stuck := [(rank, stall) for rank, stall in latest if _is_unresolved(rank, stall)]:
        rank, stall = _likeliest_cause(stuck)
        waited = max(rank.latest.idle, _idle(stall) + rank.elapsed - stall.time)
        state = "and counting" if rank.state == "running" else "when the run ended"
        evidence = [f"No progress for {duration(waited)} {state}"]
        if others := [other for other, _ in stuck if other is not rank]:
            evidence.append(f"Also stalled, perhaps in waiting for it: {ranks_in_words(others)}")
        yield _stalled(rank, stall, evidence)
    elif silent := [rank for rank in run.ranks if rank.state == "running" and rank.silence > SILENT_SECONDS]:
        rank = silent[0]
        evidence = [f"The process is there, but has written nothing for {duration(rank.silence)}"]
        advice = "See whether it is suspended, or whether the record's disk is full. Else take its stack with py-spy."
        headline = f"Stalled after step {rank.latest.step:,} on {place_of(rank)}"
        yield Finding("stalled", headline, evidence, advice, rank.latest.step, rank.number, rank.header.host)


def past_stalls(run: RecordedRun) -> Iterator[Finding]:
    worst = max(run.ranks, key=lambda rank: rank.latest.stalled)
    part, stalls = ratio(worst.latest.stalled, worst.elapsed) or 0.0, run.events(catalog.STALL_EVENT)
    if stalls and part >= STALLED_SHARE:
        (step, _), *_ = Counter(stall.step for _, stall in stalls).most_common(1)
        rank, stall = _likeliest_cause([pair for pair in stalls if pair[1].step == step])
        times = counted(max(1, len(worst.events(catalog.STALL_EVENT)) + worst.repeats[stall.name]), "stall")
        yield _stalled(rank, stall, [f"{times} took {duration(worst.latest.stalled)}, {share(part)} of the run"])


def _is_unresolved(rank: Rank, stall: Event) -> bool:
    # The error that ends a hang counts as progress.
    ended_in_it = rank.state not in ("running", "completed") and rank.latest.step < stall.step
    return ended_in_it or (rank.state != "completed" and rank.latest.time - rank.latest.idle < stall.time - 0.1)


def _idle(stall: Event) -> float:
    idle = stall.attributes.get(catalog.IDLE_TIME.name)
    return idle if isinstance(idle, float) and 0 < idle < 1e9 else 0.0


def _likeliest_cause(stalls: list[tuple[Rank, Event]]) -> tuple[Rank, Event]:
    """Not a rank that waits for the others, and else the one that is where the fewest are."""
    company = Counter(_location(stall) for _, stall in stalls)

    def innocence(stall: Event) -> tuple[bool, int, bool]:
        phase, innermost = stall.attributes.get(catalog.PHASE_NAME), str(stall.attributes.get(catalog.STACK))[-200:]
        waits = phase == "backward" or bool(_WAITING_FOR_OTHERS.search(innermost))
        return waits, company[_location(stall)], phase != "data"

    return min(stalls, key=lambda pair: innocence(pair[1]))


def _location(stall: Event) -> str | None:
    """The innermost line of the script's own."""
    frames = _FRAME.findall(str(stall.attributes.get(catalog.STACK))[-30_000:])
    own = [frame for frame in frames if not _LIBRARY.search(frame[0])] or frames
    return "{}:{}, in {}".format(*own[-1]) if own else None


def _stalled(rank: Rank, stall: Event, evidence: list[str]) -> Finding:
    phase, location = str(stall.attributes.get(catalog.PHASE_NAME)), _location(stall)
    evidence.insert(0, f"At {location}" if location else "No stack was taken: the whole process was held up")
    advice = _STALL_ADVICE.get(
        phase, "See what that line waits for. If it is just slow, raise OTEL_TRAIN_STALL_TIMEOUT."
    )
    headline = f"Stalled at step {stall.step:,} on {place_of(rank)}, in phase {phase}"
    return Finding("stalled", headline, evidence, advice, stall.step, rank.number, rank.header.host, phase, location)


def ending(run: RecordedRun) -> Iterator[Finding]:
    """Of the rank that stopped first, since its launcher then stops the others."""
    stopped = [rank for rank in run.ranks if rank.state in ("failed", "killed", "interrupted")]
    if not stopped:
        return
    rank = min(stopped, key=lambda rank: (rank.state == "interrupted", rank.started + rank.elapsed))
    cause, step = rank.end.error if rank.end else None, rank.latest.step
    where = f"after step {step:,}" + f" on {place_of(rank)}" * (run.world_size > 1)
    if rank.state == "killed":
        kind, headline = "killed", f"Killed {where}"
        evidence = [f"Its record stops after {duration(rank.elapsed)} with no last word, as after SIGKILL or a crash"]
        advice = "Look in the scheduler's log and in dmesg for a time limit, the out-of-memory killer or a lost node."
    elif rank.state == "failed":
        kind, headline, advice = "failed", f"Failed {where}", "Read the traceback on that process's stderr."
        code = rank.end.exit_code if rank.end else None
        evidence = [f"It ended with {cause}" + f" and exit code {code}" * (code is not None)]
    elif cause in ("KeyboardInterrupt", "SIGINT"):
        kind, headline, evidence, advice = "interrupted", f"Interrupted {where}", ["Ctrl-C stopped it"], None
    else:
        kind, headline = "preempted", f"Preempted after step {run.step:,}"
        evidence = [f"{cause} stopped it after {duration(rank.elapsed)}, as a scheduler or `kill` would"]
        advice = "Resume it. To lose less, save more often, or from a handler of that signal."
    for state in "failed", "killed", "interrupted":
        if others := [other for other in stopped if other is not rank and other.state == state]:
            evidence.append(f"{'Also ' if state == rank.state else 'Then '}{state}: {ranks_in_words(others)}")
    found = Finding(kind, headline, evidence, advice, step, rank.number, rank.header.host)
    saved = _last_saved(run)
    if (good := last_checkpoint(run, before=run.step + 2)) and good.step_number >= saved:
        lost = counted(max(0, run.step - good.step_number), "step")
        evidence.append(f"The last checkpoint is {_named(good)}, with {lost} after it")
        found = replace(found, checkpoint=good.path, checkpoint_step=good.step_number)
    elif not saved:
        evidence.append("No checkpoint was saved")
    elif all(each.step_number < saved for each in run.checkpoints()):
        evidence.append(f"The last checkpoint is from step {saved:,}; the record does not have its path")
    yield found
