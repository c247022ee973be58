"""A run's figures over all its ranks. The fields are the keys of `--json`, and so are public."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any

import msgspec

from otel_train._internal.records.ranks import Rank, value_in
from otel_train._internal.records.runs import RecordedRun
from otel_train._internal.schema import catalog, phases
from otel_train._internal.schema.record_format import Rates


@dataclass(frozen=True)
class Overview:
    id: str
    name: str
    path: str
    state: str
    started: str
    elapsed_seconds: float
    framework: str | None
    device: str | None
    devices: int
    ranks: int
    world_size: int
    parameters: int | None
    step: int
    steps: int
    planned_steps: int | None
    samples: int | None
    tokens: int | None
    flops: float | None
    loss: float | None
    step_seconds: dict[str, float] | None
    phase_seconds: dict[str, float]
    steps_per_second: float | None
    samples_per_second: float | None
    tokens_per_second: float | None
    flops_per_second: float | None
    mfu: float | None
    energy_joules: float | None
    device_seconds: float
    currency: str | None
    price_per_hour: float | None  # of all its devices
    cost: float | None
    remaining_seconds: float | None
    projected_seconds: float | None
    projected_cost: float | None


def overview(run: RecordedRun) -> Overview:
    lead, ranks = run.lead, run.ranks
    latest = [rank.latest for rank in ranks]
    rates = [rank.reading.throughput if rank.reading else Rates() for rank in ranks]
    whole = all(each.steps for each in rates)  # or the sums would be short of a rank
    prices = [_price(rank) for rank in ranks] if len({rank.info(catalog.CURRENCY) for rank in ranks}) == 1 else [None]
    price = total(prices)
    cost = total(
        None if each is None else each * rank.elapsed / 3600 for each, rank in zip(prices, ranks, strict=False)
    )
    planned, remaining = lead.figure(catalog.PLANNED_STEPS), _remaining(run)
    losses = [each.loss for each in latest if each.loss is not None]
    losing = any(rank.latest.loss is None and rank.figure(catalog.NONFINITE_STEPS) for rank in ranks)
    percentiles = lead.reading.step_time if lead.reading else None
    by_phase = {phase: mean([getattr(each, phase) for each in latest]) for phase in phases.NAMES}
    return Overview(
        id=lead.header.run_id,
        name=lead.header.name,
        path=str(run.folder),
        state=run.state,
        started=datetime.fromtimestamp(run.started, timezone.utc).isoformat(timespec="seconds"),
        elapsed_seconds=run.elapsed,
        framework=_of_type(str, lead.info(catalog.FRAMEWORK)),
        device=_of_type(str, lead.info(catalog.DEVICE_NAME)),
        devices=sum(rank.devices for rank in ranks),
        ranks=len(ranks),
        world_size=run.world_size,
        parameters=_of_type(int, lead.info(catalog.PARAMETERS)),
        step=run.step,
        steps=max(each.steps for each in latest),
        planned_steps=int(planned) if planned else None,
        samples=_sum_of_known(each.samples for each in latest),
        tokens=_sum_of_known(each.tokens for each in latest),
        flops=total(each.flops for each in latest),
        loss=None if losing else mean(losses),
        step_seconds=msgspec.structs.asdict(percentiles) if percentiles else None,
        phase_seconds={phase: seconds for phase, seconds in by_phase.items() if seconds},
        steps_per_second=mean([each.steps for each in rates if each.steps]),
        samples_per_second=_sum_of_known(each.samples for each in rates) if whole else None,
        tokens_per_second=_sum_of_known(each.tokens for each in rates) if whole else None,
        flops_per_second=total(each.flops for each in rates),
        mfu=ratio(total(_mfu(rank) for rank in ranks), len(ranks)),
        energy_joules=_energy(ranks),
        device_seconds=sum(rank.devices * rank.elapsed for rank in ranks),
        currency=None if price is None else str(lead.info(catalog.CURRENCY) or ""),
        price_per_hour=price,
        cost=cost,
        remaining_seconds=remaining,
        projected_seconds=total([run.elapsed, remaining]),
        projected_cost=total([cost, None if price is None or remaining is None else price * remaining / 3600]),
    )


def ratio(amount: float | None, whole: float | None) -> float | None:
    return None if amount is None or whole is None or whole < 1e-9 else amount / whole


def total(values: Iterable[float | None]) -> float | None:
    """Unknown if any part is."""
    every = list(values)
    known = [value for value in every if value is not None]
    return sum(known) if known and len(known) == len(every) else None


def mean(values: list[float]) -> float | None:
    return sum(value / len(values) for value in values) if values else None


def _sum_of_known(values: Iterable[Any]) -> Any:
    """In a pipeline, only some ranks see the batch."""
    known = [value for value in values if value is not None]
    return sum(known) if known else None


def _remaining(run: RecordedRun) -> float | None:
    lead = run.lead
    finished = lead.figure(catalog.PLANNED_STEPS) == run.step or (lead.end and lead.end.stop_reason)
    if run.state != "running" and finished:
        return 0.0
    return max((rank.latest.remaining for rank in run.ranks if rank.latest.remaining is not None), default=None)


def _price(rank: Rank) -> float | None:
    price = rank.reading.price_per_hour if rank.reading else None
    return None if price is None else price * rank.devices


def _mfu(rank: Rank) -> float | None:
    return ratio(rank.reading.throughput.flops, rank.reading.peak_flops) if rank.reading else None


def _energy(ranks: list[Rank]) -> float | None:
    """Each GPU once, since several ranks may report it."""
    by_gpu: dict[str, list[float]] = {}
    for gpu in (gpu for rank in ranks if rank.reading for gpu in rank.reading.gpus):
        joules = value_in(gpu.points, catalog.ENERGY)
        by_gpu.setdefault(gpu.id, []).extend([] if joules is None else [joules])
    return total(max(each, default=None) for each in by_gpu.values())


def _of_type(kind: type, value: object) -> Any:
    return value if type(value) is kind else None
