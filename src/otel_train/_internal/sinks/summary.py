"""The few lines on stderr at the end of a run."""

from __future__ import annotations

from collections.abc import Iterator

from otel_train._internal.core.figures.snapshot import Figures
from otel_train._internal.core.speed.lines import hot_lines
from otel_train._internal.schema.settings import variable
from otel_train._internal.schema.sources import described, estimates, inferred, named
from otel_train._internal.schema.thresholds import HOT_LINE_SHOWN_SHARE
from otel_train._internal.util.wording import counted, duration, flop_rate, money, number, share

_SHOWN_LINES = 3


def summary(name: str, figures: Figures, report_command: str | None = None, world_size: int = 1) -> str:
    counts = [counted(figures.steps, "step")]
    if figures.step_number != figures.steps:
        counts[0] += f" (ending at step {figures.step_number:,})"
    for amount, noun in (
        (figures.epochs, "epoch"),
        (figures.evaluations, "evaluation"),
        (figures.saves, "checkpoint"),
    ):
        if amount:
            counts.append(counted(amount, noun))
    cause = f" ({why})" if (why := figures.error or figures.stop_reason) else ""
    lines = [f"{name} {figures.state}{cause} after {duration(figures.elapsed)}: {', '.join(counts)}"]
    whose = [("ranks", f"these figures are rank 0's only; the report covers all {world_size:,} ranks")] * (
        world_size > 1
    )
    previous = None
    for label, text in [*whose, *_rows(figures), *([("report", report_command)] if report_command else [])]:
        lines.append(f"  {'' if label == previous else label:<12}{text}")
        previous = label
    return "\n".join(lines)


def _rows(figures: Figures) -> Iterator[tuple[str, str]]:
    rates, sources = figures.overall, figures.sources
    units = ((rates.steps, "steps"), (rates.samples, "samples"), (rates.tokens, "tokens"))
    generated = (rates.generated_tokens, "generated tokens")
    throughput = [f"{number(rate)} {unit}/s" for rate, unit in (*units, generated) if rate]
    if rates.flops:
        doubt = "an estimate of " * ("flops" in estimates(sources))
        throughput.append(f"{doubt}{flop_rate(rates.flops)} ({described('flops', sources)})")
    yield "throughput", ", ".join(throughput) or "unknown: a rate needs at least two steps"
    if (mfu := figures.mfu(rates)) is not None and figures.peak:
        doubt = " (an estimate)" * ("flops" in estimates(sources))
        yield "MFU", f"{number(mfu * 100)}% of {flop_rate(figures.peak)}{doubt}"
    if (hfu := figures.hfu(rates)) is not None:
        yield "MFU", f"hardware utilisation, with rematerialisation: {number(hfu * 100)}%"

    loss = [] if figures.loss is None else [f"{figures.loss:.4g} at the latest step, {described('loss', sources)}"]
    if figures.health.nonfinite_steps:
        loss.append(f"NaN or infinite in {counted(figures.health.nonfinite_steps, 'step')}")
    if loss:
        yield "loss", "; ".join(loss)
    if skipped := figures.health.skipped_steps:
        scale = f"; its scale is {figures.loss_scale:g}" if figures.loss_scale else ""
        yield "loss", f"the gradient scaler skipped {counted(skipped, 'step')}{scale}"
    if (rise := figures.health.rise) is not None and rise.kind == "diverged":
        yield "trouble", f"the loss began to diverge at step {rise.step:,}, from about {rise.usual:.4g}"
    for first in figures.health.first_anomalies:
        yield "trouble", first.summarize(figures.health.anomaly_counts[type(first)] or 1)
    for mistake in figures.health.mistakes:
        yield "trouble", f"{mistake.cause.kind}: {mistake.evidence}"

    total = sum(figures.phases.values())
    on_device = figures.devices is not None and figures.devices.accelerated
    labels = {"other": "device work and other"} if on_device and "backward" not in figures.phases else {}
    by_size = sorted(figures.phases.items(), key=lambda item: -item[1])
    yield (
        "time",
        ", ".join(f"{labels.get(phase, phase)} {share(seconds / total)}" for phase, seconds in by_size),
    )
    if figures.peer_wait and total:
        waiting = share(min(1.0, figures.peer_wait / figures.elapsed))
        yield "time", f"waiting for other ranks {waiting}, as a part of the phases above"
    for place, part in hot_lines(figures.speed.sampled, figures.phases if on_device else None)[:_SHOWN_LINES]:
        if part >= HOT_LINE_SHOWN_SHARE:
            yield "lines", f"{share(part)} of the steps' time at {place}"
    if reasons := figures.speed.recompilations:
        yield "compiler", f"{counted(sum(reasons.values()), 'recompilation')}, mostly for: {next(iter(reasons))}"
    for cause in figures.speed.causes:
        yield "trouble", f"{cause.event.removeprefix('training.')}: {cause.text}"
    if figures.memory is not None and figures.memory.peak:
        yield "memory", f"{number(figures.memory.peak / 2**30)} GiB at the peak"
    if on_device or figures.price_per_hour is not None:
        yield "cost", f"{_spent(figures, figures.device_time)} on this rank"
    planned, projected = figures.planned_steps, figures.projected_device_time
    if planned is not None and projected is not None and planned > figures.step_number and not figures.stop_reason:
        whole = duration(projected / figures.device_count)
        doubt = " (an estimate)" * ("planned_steps" in estimates(sources))
        yield "projected", f"in total, {whole} and {_spent(figures, projected)} to step {planned:,}{doubt}"

    for way in inferred(sources):
        yield "inferred", way
    for figure, reason in figures.withdrawn.items():
        if figure != "flops":  # they have a line below, with the setting
            yield "withdrawn", f"{named(figure)}: {reason}"
    for text in _missing(figures):
        yield "missing", text


def _missing(figures: Figures) -> Iterator[str]:
    sources, stages = figures.sources, figures.stages
    if "loss" not in sources and (stages is None or stages.has_last):
        yield "loss: call otel_train.log(loss=...)"
    if figures.samples is None:
        yield f"samples: set {variable('samples_per_step')}"
    if figures.tokens is None:
        yield f"tokens, if the model has any: set {variable('tokens_per_step')}"
    if figures.flops is None:
        what = "total FLOPs" if figures.overall.flops else "FLOPs and MFU"
        why = f" ({figures.why_no_flops})" if figures.why_no_flops else ""
        setting = (
            "tokens_per_step"
            if sources.get("flops") in ("flops_per_token", "transformer_formula")
            else "flops_per_step"
        )
        yield f"{what}: set {variable(setting)}{why}"
    if figures.peak is None:
        device = figures.devices.name if figures.devices and figures.devices.name else "this device"
        yield f"MFU: set {variable('peak_flops')} (no peak is known for {device})"
    if figures.planned_steps is None:
        yield f"ETA: set {variable('total_steps')}"
    if figures.price_per_hour is None and figures.devices is not None and figures.devices.accelerated:
        yield f"cost in money: set {variable('price_per_hour')}"


def _spent(figures: Figures, device_time: float) -> str:
    hours = f"{number(device_time / 3600)} device-hours"
    if (cost := figures.cost(device_time)) is None:
        return hours
    return f"{money(cost, figures.currency)} ({hours})"
