"""The few lines on stderr at the end of a run."""

from __future__ import annotations

from collections.abc import Iterator

from otel_train._internal.core.figures import Figures
from otel_train._internal.schema.settings import variable
from otel_train._internal.util.wording import counted, duration, flop_rate, money, number, share

_INFERENCES = {
    ("samples", "loader"): "samples from the loader's batch size",
    ("samples", "model_input"): "samples from the shape of the model's input",
    ("tokens", "embedding_input"): "tokens from the embedding's input",
    ("planned_steps", "lr_schedule"): "planned steps from the learning-rate schedule",
    ("planned_steps", "progress_bar"): "planned steps from the progress bar",
    ("start_step", "lr_schedule"): "first step number from the learning-rate schedule",
    ("start_step", "optimizer"): "first step number from the optimizer's state",
}
_LOSS_SOURCES = {
    "backward": "as passed to backward()",
    "returned": "as the step gave it",
    "trainer": "as the trainer had it",
    "log": "as logged",
}
_FLOP_SOURCES = {
    "counted": "counted",
    "flops_per_step": "declared per step",
    "flops_per_token": "declared per token",
    "transformer_formula": "by the transformer formula",
    "total_flos": "the Trainer's total_flos, which leaves out attention",
}


def summary(name: str, figures: Figures, report_command: str | None = None) -> str:
    counts = [counted(figures.steps, "step")]
    if figures.step_number != figures.steps:
        counts[0] += f" (to step {figures.step_number:,})"
    for amount, noun in (
        (figures.epochs, "epoch"),
        (figures.evaluations, "evaluation"),
        (figures.saves, "checkpoint"),
    ):
        if amount:
            counts.append(counted(amount, noun))
    cause = f" ({why})" if (why := figures.error or figures.stop_reason) else ""
    lines = [f"{name} {figures.state}{cause} after {duration(figures.elapsed)}: {', '.join(counts)}"]
    previous = None
    for label, text in [*_rows(figures), *([("report", report_command)] if report_command else [])]:
        lines.append(f"  {'' if label == previous else label:<12}{text}")
        previous = label
    return "\n".join(lines)


def _rows(figures: Figures) -> Iterator[tuple[str, str]]:
    rates, sources = figures.overall, figures.sources
    units = ((rates.steps, "steps"), (rates.samples, "samples"), (rates.tokens, "tokens"))
    throughput = [f"{number(rate)} {unit}/s" for rate, unit in units if rate]
    if rates.flops:
        throughput.append(f"{flop_rate(rates.flops)} ({_FLOP_SOURCES[sources['flops']]})")
    yield "throughput", ", ".join(throughput) or "unknown: it takes two steps"
    if (mfu := figures.mfu(rates)) is not None and figures.peak:
        doubt = "; over 100%, so the peak or the FLOPs are wrong" if mfu > 1 else ""
        yield "MFU", f"{number(mfu * 100)}% of {flop_rate(figures.peak)}{doubt}"
    if (hfu := figures.hfu(rates)) is not None:
        yield "MFU", f"hardware utilisation, with rematerialisation: {number(hfu * 100)}%"

    loss = [] if figures.loss is None else [f"{figures.loss:.4g} {_LOSS_SOURCES[sources['loss']]}"]
    if figures.health.nonfinite_steps:
        loss.append(f"not finite in {counted(figures.health.nonfinite_steps, 'step')}")
    if loss:
        yield "loss", "; ".join(loss)
    if skipped := figures.health.skipped_steps:
        scale = f"; its scale is {figures.loss_scale:g}" if figures.loss_scale else ""
        yield "loss", f"the gradient scaler skipped {counted(skipped, 'step')}{scale}"
    for first in figures.health.first_anomalies:
        yield "trouble", first.summarize(figures.health.anomaly_counts[type(first)] or 1)

    total = sum(figures.phases.values())
    on_device = figures.devices is not None and figures.devices.accelerated
    labels = {"other": "device work and other"} if on_device and "backward" not in figures.phases else {}
    by_size = sorted(figures.phases.items(), key=lambda item: -item[1])
    yield (
        "time",
        ", ".join(f"{labels.get(phase, phase)} {share(seconds / total)}" for phase, seconds in by_size),
    )
    if figures.memory is not None and figures.memory.peak:
        yield "memory", f"{number(figures.memory.peak / 2**30)} GiB at the peak"
    if on_device or figures.price_per_hour is not None:
        yield "cost", f"{_spent(figures, figures.device_time)} on this rank"
    planned, projected = figures.planned_steps, figures.projected_device_time
    if planned is not None and projected is not None and planned > figures.step_number and not figures.stop_reason:
        whole = duration(projected / figures.device_count)
        yield "projected", f"{whole} and {_spent(figures, projected)} to step {planned:,}"

    if inferred := [text for (figure, source), text in _INFERENCES.items() if sources.get(figure) == source]:
        yield "inferred", "; ".join(inferred)
    for text in _missing(figures):
        yield "missing", text


def _missing(figures: Figures) -> Iterator[str]:
    sources = figures.sources
    if "loss" not in sources:
        yield "loss: call otel_train.log(loss=...)"
    if "samples" not in sources:
        yield f"samples: set {variable('samples_per_step')}"
    if "tokens" not in sources:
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
