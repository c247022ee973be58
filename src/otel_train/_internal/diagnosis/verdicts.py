"""Every conclusion that a report can reach. To add one, write a check and give it a row in `VERDICTS`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, NamedTuple

from otel_train._internal.diagnosis import endings, gpus, mismatches, stalls
from otel_train._internal.diagnosis.activity import activities, groups
from otel_train._internal.diagnosis.checkpoints import Resumption, resumption
from otel_train._internal.diagnosis.findings import Finding
from otel_train._internal.diagnosis.learning import divergence, inert, mistakes
from otel_train._internal.diagnosis.speed import gains, hot_lines, imbalance, memory, slowness, stragglers, trends
from otel_train._internal.records import provenance
from otel_train._internal.records.runs import RecordedRun, ranks_in_words
from otel_train._internal.schema import catalog, sources, thresholds
from otel_train._internal.schema.mistakes import KINDS, NOT_LEARNING
from otel_train._internal.util.wording import counted, sentence, share


class Verdict(NamedTuple):
    kind: str  # its name in `--json`
    tone: Literal["bad", "warning"]  # its colour, in the terminal and on the page
    check: Callable[[RecordedRun], Finding | None]
    why_unchecked: Callable[[RecordedRun], str | None] = lambda _: None  # where finding nothing shows nothing
    resumes: bool = False  # its evidence says which checkpoint to go on from
    gpu_evidence: Callable[[RecordedRun, Finding], list[str]] = lambda *_: []  # the GPUs' faults that may explain it


@dataclass(frozen=True)
class Check:
    """The fields are keys of `--json`, so they can't be renamed."""

    status: Literal["passed", "found", "not_checked"]
    reason: str | None = None


def _needs_steps(run: RecordedRun) -> str | None:
    return None if slowness.mean_steps(run) else "it has too few steps"


def _needs_data_wait(run: RecordedRun) -> str | None:
    if sources.PREFETCH_WAIT in provenance.withdrawn(run):
        return "its wait for a thread that reads a DataLoader was not timed"
    if (means := slowness.mean_steps(run)) and not any(step.data_share for step in means):
        return "no wait for a batch was timed: loop over a DataLoader or otel_train.step_iterator()"
    return _needs_steps(run)


def _needs_saves(run: RecordedRun) -> str | None:
    steps = {each.step_number for each in run.saves()}
    return _needs_steps(run) or (None if len(steps) > 1 else "fewer than two saves were seen")


def _needs_ranks(run: RecordedRun) -> str | None:
    return "it has one rank" if run.world_size == 1 else None


def _needs_replicas(run: RecordedRun) -> str | None:
    return _needs_ranks(run) or mismatches.why_replicas_are_unchecked(run)


def _needs_waits(run: RecordedRun) -> str | None:
    if reason := _needs_ranks(run):
        return reason
    metrics = catalog.PEER_WAIT_TIME, catalog.CURRENT_PEER_WAIT
    is_known = run.state == "completed" or any(run.lead.value(metric) is not None for metric in metrics)
    return None if is_known else "the ranks' waits for each other were not measured"


def _needs_column(name: str, what: str) -> Callable[[RecordedRun], str | None]:
    return lambda run: (
        None if any(rank.windows.total(name) for rank in run.ranks) else _needs_steps(run) or f"{what} was not measured"
    )


def _needs_ends(run: RecordedRun) -> str | None:
    return "a record's last line is damaged" if any(rank.may_have_lost_its_end() for rank in run.ranks) else None


# The report lists its findings in this order, and the first is its verdict. So a cause comes before its effects.
VERDICTS = (
    Verdict("out_of_memory", "bad", endings.out_of_memory, resumes=True),
    Verdict("diverged", "bad", divergence.diverged, divergence.why_unchecked, resumes=True),
    Verdict("desynchronized", "bad", mismatches.desynchronized, _needs_waits, resumes=True),
    Verdict("stalled", "bad", stalls.hang, resumes=True, gpu_evidence=gpus.before_the_end),
    Verdict("failed", "bad", mismatches.raised_into_a_wait, _needs_ends, resumes=True),
    Verdict("failed", "bad", endings.failed, _needs_ends, resumes=True, gpu_evidence=gpus.before_the_end),
    Verdict("killed", "bad", endings.killed, _needs_ends, resumes=True, gpu_evidence=gpus.before_the_end),
    Verdict("stalled", "bad", stalls.hang_after_a_crash),
    Verdict("replicas_differ", "bad", mismatches.replicas_differ, _needs_replicas),
    Verdict("not_learning", "bad", inert.not_learning, inert.why_unchecked),
    Verdict("timed_out", "warning", endings.timed_out, _needs_ends, resumes=True),
    Verdict("preempted", "warning", endings.preempted, _needs_ends, resumes=True),
    Verdict("stopped_early", "warning", endings.stopped_early, endings.why_plan_is_unchecked, resumes=True),
    Verdict("stalled", "bad", stalls.past_stalls),
    *(
        Verdict(kind, "warning", partial(mistakes.found, kind), partial(mistakes.why_unchecked, kind))
        for kind in KINDS
        if kind != NOT_LEARNING
    ),
    Verdict("memory_leak", "warning", memory.memory_leak, memory.why_unchecked),
    # From here on, those that have a gain are put in its order.
    Verdict("straggler", "warning", stragglers.straggler, stragglers.why_unchecked, gpu_evidence=gpus.while_slow),
    Verdict("gpu_fault", "warning", gpus.gpu_fault, gpus.why_unchecked),  # after those that have it as their evidence
    Verdict("gc_bound", "warning", slowness.gc_bound, _needs_column("gc", "the garbage collector's time")),
    Verdict("cpu_starved", "warning", slowness.cpu_starved, _needs_column("cpu_wait", "the wait for a CPU")),
    Verdict("input_bound", "warning", slowness.input_bound, _needs_data_wait),
    Verdict("checkpoint_bound", "warning", slowness.checkpoint_bound, _needs_saves),
    Verdict("compile_bound", "warning", trends.compile_bound, trends.why_compilation_is_unchecked),
    Verdict("imbalanced", "warning", imbalance.imbalanced, imbalance.why_unchecked),
    Verdict("slowed_down", "warning", trends.slowed_down, trends.why_slowdown_is_unchecked),
    # Last, since Ctrl-C is how a trial run normally ends.
    Verdict("interrupted", "warning", endings.interrupted, _needs_ends, resumes=True),
)
# What each check looks for, to follow "No sign of". A run that caught an error, or had a short stall, still passes.
_LOOKS_FOR = {
    "out_of_memory": "a fatal out-of-memory error",
    "diverged": "divergence",
    "desynchronized": "mismatched collectives",
    "stalled": "a hang or long stalls",
    "failed": "an error in the script",
    "killed": "a crash or a kill from outside",
    "replicas_differ": "replicas that differ",
    "not_learning": "updates that change nothing",
    "timed_out": "Slurm's time limit",
    "preempted": "preemption",
    "stopped_early": "an early stop",
    "untrained_parameters": "weights that are never trained",
    "gradients_not_cleared": "gradients that are never cleared",
    "wrong_mode": "training in eval mode",
    "duplicate_data": "duplicate data",
    "bad_resume": "a resume that loses something",
    "straggler": "a slow rank",
    "gpu_fault": "a GPU's faults",
    "gc_bound": "slow garbage collection",
    "cpu_starved": "a lack of CPU",
    "input_bound": "slow data loading",
    "checkpoint_bound": "slow checkpoints",
    "compile_bound": "compilation that goes on",
    "imbalanced": "uneven work between ranks",
    "slowed_down": "a slowdown",
    "memory_leak": "a memory leak",
    "interrupted": "Ctrl-C",
}
# The detectors in the training's process that a check relies on, and those that "Healthy" does.
_DETECTORS = {
    "diverged": (sources.NONFINITE_CHECK, sources.DIVERGENCE_CHECK),
    "stalled": (sources.STALL_CHECK,),
    "desynchronized": (sources.STALL_CHECK,),
    "memory_leak": (sources.MEMORY_CHECK, sources.SPEED_CHECK),
    **dict.fromkeys(KINDS, (sources.MISTAKE_CHECK,)),
}
_FOR_HEALTH = sources.NONFINITE_CHECK, sources.DIVERGENCE_CHECK, sources.SPIKE_CHECK, sources.STALL_CHECK
# Any other anomaly is called by its event's name: `training.loss_spike` is a "loss spike".
_ANOMALY_NOUNS = {
    catalog.NONFINITE_EVENT: "non-finite value",
    catalog.OUT_OF_MEMORY_EVENT: "failed allocation",
    catalog.MEMORY_GROWTH_EVENT: "warning of growing memory",
    catalog.GPU_FAULT_EVENT: "GPU fault",
}


def diagnose(run: RecordedRun) -> tuple[list[Finding], dict[str, Check]]:
    """There is always a finding: with no other it is `healthy`, or `unknown` if the records can't show that."""
    found, explained = _found(run)
    resume, gap, withdrawn = resumption(run), _gap(run), provenance.withdrawn(run)
    checks = {}
    for row in VERDICTS:
        if any(other.kind == row.kind for other, _ in found):
            checks[row.kind] = Check("found")
        elif row.kind not in checks:
            reason = _failed(withdrawn, _DETECTORS.get(row.kind, ())) or row.why_unchecked(run) or gap
            reason = explained.get(row.kind, reason)
            checks[row.kind] = Check("not_checked" if reason else "passed", reason)
    first_to_resume = next((finding for row, finding in found if row.resumes), None)
    gap = gap or _failed(withdrawn, _FOR_HEALTH)
    findings = gains.largest_first([finding for _, finding in found], run)
    findings = findings or [_unknown(gap) if gap else _healthy(run, checks)]
    return [_with_checkpoint(each, resume, each is first_to_resume) for each in findings], checks


def in_brief(run: RecordedRun) -> list[Finding]:
    """For a list: the same kinds in the same order, with less evidence. Empty if too little was read to tell."""
    if not all(rank.is_read_through for rank in run.ranks):
        is_diverged = run.lead.is_read_through and divergence.diverged(run)
        return [Finding("Diverged", [], kind="diverged")] if is_diverged else []
    if findings := gains.largest_first([finding for _, finding in _found(run)[0]], run):
        return findings
    gap = _gap(run) or _failed(provenance.withdrawn(run), _FOR_HEALTH)
    return [_unknown(gap) if gap else Finding("No fault found", [], kind="healthy")]


def tone(finding: Finding) -> str:
    if finding.kind == "healthy":
        return "good"
    return next((row.tone for row in VERDICTS if row.kind == finding.kind), "warning")


def looks_for(kind: str) -> str:
    return _LOOKS_FOR.get(kind) or kind.replace("_", " ")


def _found(run: RecordedRun) -> tuple[list[tuple[Verdict, Finding]], dict[str, str]]:
    found = [(row, _completed(finding, row, run)) for row in VERDICTS if (finding := row.check(run))]
    explained = _explained({row.kind: finding for row, finding in found})
    return [(row, finding) for row, finding in found if row.kind not in explained], explained


def _explained(found: dict[str, Finding]) -> dict[str, str]:
    """The findings that may be only the effect of another, each with why it is left unchecked."""
    causes = {}
    if (slowdown := found.get("slowed_down")) and "straggler" in found and found["straggler"].step is not None:
        causes["slowed_down"] = "straggler"
    elif slowdown and slowdown.phase == "compilation" and "compile_bound" in found:
        causes["slowed_down"] = "compile_bound"
    if {"memory_leak", "compile_bound"} <= found.keys():  # a compiler keeps all that it has made
        causes["memory_leak"] = "compile_bound"
    return {kind: f"it may come from {looks_for(cause)}" for kind, cause in causes.items()}


def _completed(finding: Finding, row: Verdict, run: RecordedRun) -> Finding:
    return replace(finding, kind=row.kind, evidence=finding.evidence + row.gpu_evidence(run, finding))


def _failed(withdrawn: dict[str, str], detectors: tuple[str, ...]) -> str | None:
    name = next((each for each in detectors if each in withdrawn), None)
    return name and f"the {sources.named(name)} was switched off after an internal error"


def _gap(run: RecordedRun) -> str | None:
    """Why no check can be said to have passed."""
    if cut := [rank for rank in run.ranks if rank.is_cut]:
        return f"the record of {ranks_in_words(cut)} is cut short: the disk was full, or otel-train itself failed"
    if damaged := [rank for rank in run.ranks if rank.has_damaged_lines()]:
        return f"the record of {ranks_in_words(damaged)} is damaged, and a lost line may have held an anomaly"
    if len(run.ranks) < run.world_size:
        return f"there are records of only {len(run.ranks):,} of its {run.world_size:,} ranks"
    if not all(rank.latest.steps for rank in run.ranks) and not (run.state == "completed" and run.step):
        return "the run has not taken a step" + " yet" * (run.state == "running")
    return None


def _unknown(gap: str) -> Finding:
    return Finding("Can't tell", [sentence(gap), "No problem was found in the part that could be read"], kind="unknown")


def _with_checkpoint(finding: Finding, resume: Resumption, explain: bool) -> Finding:
    advice = finding.advice
    if explain and resume.path and finding.kind == "diverged":
        advice = f"Resume from that checkpoint. {advice}"
    evidence = finding.evidence + [resume.evidence] * explain
    return replace(finding, evidence=evidence, advice=advice, checkpoint=resume.path, checkpoint_step=resume.step)


def _healthy(run: RecordedRun, checks: dict[str, Check]) -> Finding:
    anomalies = [counted(count, _noun(name)) for name, count in run.anomaly_counts().items()]
    if doubt := checks["diverged"].reason:
        evidence = [f"{'The run had ' + ' and '.join(anomalies) if anomalies else 'No stall'}. {sentence(doubt)}"]
    elif anomalies:
        evidence = [f"The run carried on after {' and '.join(anomalies)}"]
    else:
        evidence = ["No NaN or infinite loss, no loss spike and no stall"]
    if not (means := slowness.mean_steps(run)):
        evidence.append("The run has too few steps to judge its speed")
    elif untimed := _needs_data_wait(run):
        evidence.append(sentence(untimed))
    else:
        evidence.append(f"Waiting for data takes {share(max(step.data_share for step in means))} of a step")
    if checks["straggler"].status == "passed":
        evidence.append(f"None of the {len(run.ranks):,} ranks holds the others up")
    if (slowest := stragglers.slowest_gpu(run)) is not None:
        evidence.append(f"The slowest GPU takes {share(max(0.0, slowest - 1))} longer than its peers for the same work")
    if any(each.waits_long for each in activities(run)):
        evidence += [group.text for group in groups(activities(run))[:4]]
    doubts = ["a NaN would not be seen"] if divergence.why_loss_is_unseen(run) else []
    # With no framework, the lines are the model too.
    for place, part in hot_lines.of_rank(run.lead)[:1] if run.lead.info(catalog.FRAMEWORK) else ():
        if part >= thresholds.HOT_LINE_LARGE_SHARE and place.phase != "rollout":
            evidence.insert(0, f"{share(part)} of the steps' time is at {place}")
            doubts.append(f"one line of the script takes {share(part)} of a step")
    return Finding(f"No fault found, but {doubts[0]}" if doubts else "Healthy", evidence, kind="healthy")


def _noun(event_name: str) -> str:
    return _ANOMALY_NOUNS.get(event_name) or event_name.removeprefix("training.").replace("_", " ")
