"""A run's figures and intervals as the lines of its record."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

from otel_train._internal.core import intervals
from otel_train._internal.core.facts import Replica
from otel_train._internal.core.figures import curves, gpu_speed
from otel_train._internal.core.figures.snapshot import Figures
from otel_train._internal.core.figures.windows import Window
from otel_train._internal.core.learning.layers import Layers
from otel_train._internal.core.pending import value_of
from otel_train._internal.core.speed.watch import News
from otel_train._internal.core.stalls.peer_waits import Collective
from otel_train._internal.core.stalls.progress import Progress
from otel_train._internal.core.stalls.watchdog import Standstill
from otel_train._internal.host.endings import Ending
from otel_train._internal.host.job.identity import Identity
from otel_train._internal.host.presence import this_process
from otel_train._internal.host.stacks import users_line
from otel_train._internal.schema import catalog, phases
from otel_train._internal.schema import record_format as lines
from otel_train._internal.sinks.durations import Buckets, StepTimes
from otel_train._internal.sinks.gauges import Gauges
from otel_train._internal.sinks.points import Point, gpu_points, known
from otel_train._internal.version import __version__

# A line has its interval's fields, under the same names.
SPAN_LINES: dict[type[intervals.AnyInterval], type[lines.Span]] = {
    intervals.Step: lines.Step,
    intervals.Stage: lines.Stage,
    intervals.Epoch: lines.Epoch,
    intervals.Evaluation: lines.Evaluation,
    intervals.Checkpoint: lines.Checkpoint,
}
# Metrics that a progress line has, by its field. A reading leaves them out.
IN_PROGRESS = {
    "time": catalog.ELAPSED_TIME,
    "step": catalog.RUN_STEP,
    "steps": catalog.STEPS,
    "samples": catalog.SAMPLES,
    "tokens": catalog.TOKENS,
    "flops": catalog.FLOPS,
    "loss": catalog.LOSS,
    "idle": catalog.IDLE_TIME,
    "remaining": catalog.REMAINING_TIME,
}
_NOT_IN_READINGS = {*IN_PROGRESS.values(), catalog.PHASE_TIME, catalog.RUN_STATUS, catalog.RUN_INFO}
_TIMES = {"duration", "stalled", "peer_wait", *phases.IN_STEP}
_MAX_PLACES = 16
_MAX_SECONDS, _MAX_SQUARE = 1e9, 1e79


def rounded(seconds: float) -> float:
    """About seven digits. Whole numbers are written with no point."""
    if seconds <= 0.0:
        return 0
    parts = 1e6 if seconds < 10.0 else _parts_of_a_second(seconds)
    # `round` is far slower with a number of digits.
    return math.floor(seconds * parts + 0.5) / parts if seconds < _MAX_SECONDS else _MAX_SECONDS


def header(identity: Identity, started: float) -> lines.Header:
    return lines.Header(
        format=lines.FORMAT,
        version=lines.VERSION,
        written_by=__version__,
        run_id=identity.run_id,
        name=identity.name,
        rank=identity.rank,
        world_size=identity.world_size,
        started=started,
        host=identity.host,
        process=this_process(),
        job=identity.job.id,
        restarts=identity.restarts,
        launch=identity.launch,
        group=identity.group,
        host_ranks=identity.host_ranks,
    )


def progress(figures: Figures, step_seconds: float) -> lines.Progress:
    remaining = figures.remaining_time
    return lines.Progress(
        rounded(figures.elapsed),
        figures.step_number,
        figures.steps,
        rounded(step_seconds),
        figures.samples,
        figures.tokens,
        _digits(figures.flops, 10),
        _digits(figures.loss, 7),
        rounded(round(figures.health.idle_time, 1)),
        None if remaining is None else rounded(round(remaining, 1)),
        figures.checkpoint_step,
        **{phase: rounded(figures.phases.get(phase, 0.0)) for phase in phases.NAMES},
    )


def reading(
    gauges: Gauges,
    started: float,
    run_start: float,
    step_times: StepTimes,
    buckets: Mapping[tuple[str, str | None], Buckets],
) -> lines.Reading:
    figures, percentiles = gauges.figures, step_times.percentiles(0.5, 0.9, 0.99, 1)
    return lines.Reading(
        time=rounded(figures.elapsed),
        started=started,
        info={**gauges.info()},
        devices=figures.device_count,
        throughput=lines.Rates(*(_digits(rate, 7) for rate in figures.overall)),
        points=_points(point for point in gauges.rank_points(figures) if point[0] not in _NOT_IN_READINGS),
        histograms=[
            lines.Histogram(
                name,
                {**known({catalog.OPERATION: operation})},
                list(each.bounds),
                list(each.state[0]),
                rounded(each.state[1]),
            )
            for (name, operation), each in buckets.items()
        ],
        gpus=[lines.Gpu(gpu.uuid, gpu.name, _points(gpu_points(gpu, {}))) for gpu in gauges.gpus()],
        step_time=lines.Percentiles(*(round(each, 9) for each in percentiles)) if percentiles else None,
        peak_flops=figures.peak,
        price_per_hour=figures.price_per_hour,
        inert_steps=figures.health.inert_steps if figures.learning_rates else None,
        point_to_point=figures.point_to_point,
        wait_free=list(figures.wait_free),
        accelerated=figures.devices is not None and figures.devices.accelerated,
        extremes={name: _extremes(each, figures.start_step, run_start) for name, each in figures.extremes.items()},
        judges_loss=True,
        has_means=True,
        rise=figures.health.rise and lines.Rise(*figures.health.rise),
        best_saves={
            name: lines.BestSave(_digits(best.value, 9) or 0.0, [checkpoint(each, run_start) for each in best.files])
            for name, best in figures.best_saves.items()
            if max(figures.saves, figures.extremes[name].points) > curves.ALWAYS_KEPT
        },
        mistakes=[
            lines.Mistake(cause.kind, step, cause.headline, evidence, cause.advice, location)
            for cause, step, evidence, location in figures.health.mistakes
        ],
        checked=figures.health.checked,
        skipped_checks=list(figures.skipped_checks),
        restored=figures.restored,
        epoch_steps=figures.epoch_steps,
        recompilations=figures.speed.recompilations,
        peer_waits=[(*where, rounded(seconds)) for where, seconds in figures.speed.peer_waits.items()],
        memory_parts=lines.MemoryParts(*parts[:4]) if (parts := figures.speed.memory_parts) else None,
        micro_batches=figures.speed.micro_batches,
        device_memory=figures.memory.capacity if figures.memory else None,
    )


def speed(news: News) -> Iterator[lines.Line]:
    for stretch in news.stretches:
        largest = stretch.largest(_MAX_PLACES).items()
        yield lines.Sampled(stretch.until, rounded(stretch.seconds), [(*at, rounded(each)) for at, each in largest])
    if news.work:
        yield lines.Work([(steps, seconds and rounded(seconds), amount) for steps, seconds, amount in news.work])
    yield from (lines.Usage(*each) for each in news.memory)


def layers(seen: Layers) -> lines.Layers:
    squares = [each for block in seen.squares.values() for each in block]
    norms = [_digits(math.sqrt(each), 6) if each is not None and each < _MAX_SQUARE else None for each in squares]
    return lines.Layers(seen.step, seen.updates, list(seen.squares), norms, seen.is_sharded, seen.near_trouble)


def checkpoint(interval: intervals.Checkpoint, run_start: float) -> lines.Checkpoint:
    return cast(lines.Checkpoint, span(interval, run_start))


def curve_points(points: Mapping[str, Sequence[curves.Point]], start_step: int, run_start: float) -> lines.Curves:
    return lines.Curves({name: _placed(each, start_step, run_start) for name, each in points.items()})


def _extremes(found: curves.Extremes, start_step: int, run_start: float) -> lines.Extremes:
    lowest, highest = (each and _placed([each], start_step, run_start)[0] for each in (found.lowest, found.highest))
    return lines.Extremes(_placed([found.last], start_step, run_start)[0], lowest, highest, found.points)


def _placed(points: Sequence[curves.Point], start_step: int, run_start: float) -> list[lines.CurvePoint]:
    """A value keeps the nine digits that a 32-bit float needs. A learning rate's is often the same at each point."""
    shown: list[lines.CurvePoint] = []
    latest, digits, floor = math.nan, None, math.floor
    low = high = scale = 0.0  # the power of ten that the latest value was in. Arithmetic is far faster than formatting
    parts = _parts_of_a_second(points[-1][1] - run_start) if points else 1.0
    for step, at, value in points:
        if value != latest:
            if not low <= value < high and 1e-12 < value < 1e8:
                power = floor(math.log10(value))
                low, high, scale = 10.0**power, 10.0 ** (power + 1), 10.0 ** (8 - power)
            latest, digits = value, floor(value * scale + 0.5) / scale if low <= value < high else _digits(value, 9)
        shown.append(
            (start_step + step, floor((at - run_start) * parts + 0.5) / parts if at > run_start else 0, digits)
        )
    return shown


def _parts_of_a_second(seconds: float) -> float:
    return 1e6 if seconds < 10.0 else 1e4 if seconds < 1000.0 else 1e2


def span(interval: intervals.AnyInterval, run_start: float) -> lines.Span:
    kind = SPAN_LINES[type(interval)]
    fields: dict[str, Any] = dict(interval.seconds) if isinstance(interval, intervals.Step) else {}
    fields.update({name: getattr(interval, name) for name in kind.__struct_fields__ if name not in fields})
    fields.update({name: rounded(fields[name]) for name in _TIMES & fields.keys() if fields[name]})
    parent = interval.parent.start if interval.parent else None
    for name, moment in ("start", interval.start), ("end", interval.end), ("parent", parent):
        fields[name] = None if moment is None else round(max(0.0, moment - run_start), 6)
    return kind(**fields)


def window(summed: Window) -> lines.Window:
    waited, starved, gc = (d and rounded(d) for d in (summed.peer_wait, summed.cpu_wait, summed.garbage_collection))
    work = [rounded(each) if each else 0 for each in summed.work.values()]
    line = lines.Window(summed.until, summed.steps, rounded(summed.seconds), work, waited, starved, gc)
    if summed.timed_steps:
        line.timed_steps, line.jitter = summed.timed_steps, summed.jitter and rounded(summed.jitter)
        common = gpu_speed.commonest(summed.fixed_work)
        line.gpu_work = {" ".join(key): round(statistics.median(each), 7) for key, each in common.items()} or None
    return line


def standstill(still: Standstill, run_start: float) -> lines.Standstill:
    peers = still.peers
    error, raised_at = peers.error or (None, None)
    return lines.Standstill(
        rounded(still.since - run_start),
        still.step_number,
        still.phase,
        rounded(still.threshold),
        peers.waiting,
        *(peers.collective or Collective()),
        still.left_loop,
        still.excused,
        raised_at or users_line(still.stack),
        still.activity,
        _groups(peers.groups, with_calls=still.is_long and peers.waiting is not False),
        peers.runs_ahead,
        peers.syncing,
        error,
        still.is_overdue,
        peers.neighbour_gone,
    )


def _groups(groups: Iterable[Progress], with_calls: bool) -> list[lines.Group]:
    return [lines.Group(each.group, each.issued, each.telling_calls() if with_calls else {}) for each in groups]


def replica(seen: Replica, step: int) -> lines.Replica:
    return lines.Replica(seen.updates, step, seen.group, seen.collectives, [_digits(value_of(s), 9) for s in seen.sums])


def end(figures: Figures, ending: Ending) -> lines.End:
    time, failed = rounded(figures.elapsed), figures.state == "failed"
    line = lines.End(time, figures.state, figures.error, ending.exit_code, figures.stop_reason)
    if failed:
        line.by_peer, line.phase, line.location = ending.by_peer, ending.phase, ending.location
        line.loader_worker = ending.loader_worker
        line.groups = _groups(figures.health.groups, with_calls=True)
    line.in_loop, line.left_loop, line.timed_out = figures.exited_in_loop, ending.left_loop, ending.timed_out
    return line


def _points(points: Iterable[Point]) -> list[lines.Point]:
    return [
        (metric.name, value if isinstance(value, int) else _digits(value, 7), {**attributes})
        for metric, value, attributes in points
        if value is not None
    ]


def _digits(value: float | None, digits: int) -> float | None:
    return None if value is None or not math.isfinite(value) else float(f"{value:.{digits}g}")
