"""What a run's memory holds, why an allocation failed, and whether memory leaks."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from otel_train._internal.core.speed import leaks
from otel_train._internal.diagnosis.findings import Finding, blame, rank_and_host
from otel_train._internal.records.ranks import Rank
from otel_train._internal.records.runs import RecordedRun
from otel_train._internal.schema import catalog, thresholds
from otel_train._internal.schema.record_format import Attributes
from otel_train._internal.util.wording import exact_size

PARTS = {"weights": "weights", "gradients": "gradients", "optimizer_state": "optimizer state", "rest": "the rest"}
_UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
_AMOUNT = r"(\d{1,15}(?:\.\d+)?) (bytes|KiB|MiB|GiB)"
_OTHERS_SHARE = 0.25  # of a device: PyTorch's own context and NCCL's buffers take less
_WHERE = {"device": "The device's tensors", "process": "The process's memory", "loader": "The loader workers' memory"}
_ADVICE = {
    "device": "Look for a list of outputs or losses that are kept without .detach() or .item().",
    "process": "Look for a list or a cache that grows in each step. A replay buffer does so until it is full.",
    "loader": "Hold the dataset's index in arrays: each worker copies the Python objects that it touches.",
}


@dataclass(frozen=True)
class Memory:
    """Bytes, of the rank that holds most. The fields are keys of `--json`, so they can't be renamed."""

    where: str | None = None  # `device` or `host`
    weights: int | None = None
    gradients: int | None = None
    optimizer_state: int | None = None
    rest: int | None = None  # of the device's peak, or of the process's memory
    growth_per_step: float | None = None
    runs_out_at_step: int | None = None


class _Leaking(NamedTuple):
    rank: Rank
    leak: leaks.Leak
    runs_out_at: int | None


def memory_of(run: RecordedRun) -> Memory:
    growth = (first.leak.rate, first.runs_out_at) if (first := next(iter(_leaking(run)), None)) else (None, None)
    weighed = [(rank, parts) for rank in run.ranks if rank.reading and (parts := rank.reading.memory_parts)]
    if not weighed:
        return Memory(None, None, None, None, None, *growth)
    metric = catalog.PROCESS_MEMORY if weighed[0][1].on_host else catalog.MEMORY_PEAK
    rank, parts = max(weighed, key=lambda each: each[0].value(metric) or 0)
    held = parts.weights, parts.gradients, parts.optimizer_state
    return Memory("host" if parts.on_host else "device", *held, _rest(rank.value(metric), held), *growth)


def parts_in_words(held: Mapping[str, int | None]) -> str:
    return ", ".join(f"{words} {exact_size(each)}" for name, words in PARTS.items() if (each := held[name]) is not None)


def at_the_failure(said: Attributes) -> list[str]:
    """From the attributes of an out-of-memory event."""
    found = (said.get(catalog.filled(catalog.MEMORY_PART, name)) for name in list(PARTS)[:-1])
    held = tuple(each if type(each) is int and each >= 0 else None for each in found)
    whole = said.get(catalog.MEMORY_ALLOCATED.name, said.get(catalog.PROCESS_MEMORY.name))
    parts = parts_in_words(dict(zip(PARTS, (*held, _rest(whole, held)), strict=True)))
    shapes = said.get(catalog.BATCH_SHAPES)
    return [f"Of that: {parts}"] * bool(parts) + [f"The model's latest inputs had the shapes {shapes}"] * bool(shapes)


def why_it_failed(message: str) -> tuple[str, str | None] | None:
    """Evidence and advice, from the CUDA allocator's own figures. Ours are read after tensors have been freed."""
    wanted, capacity, free, allocated, unused = (
        float(found[1]) * _UNITS[found[2]] if (found := re.search(pattern.format(_AMOUNT), message)) else None
        for pattern in (
            "Tried to allocate {}",
            "total capacity of {}",
            "of which {} is free",
            "{} is allocated by PyTorch",
            "{} is reserved by PyTorch but unallocated",
        )
    )
    if wanted is None or capacity is None or free is None or allocated is None or unused is None:
        return None
    if unused + free >= wanted and unused >= thresholds.FRAGMENTED_SHARE * capacity:
        evidence = f"Fragmentation: {exact_size(unused)} was unused, in pieces too small for {exact_size(wanted)}"
        return evidence, "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or pad the batches to a few shapes."
    if (others := capacity - free - allocated - unused) > _OTHERS_SHARE * capacity:
        evidence = f"{exact_size(others)} of the device was held outside this process's PyTorch"
        return evidence, "Look in nvidia-smi for another process on that GPU."
    return f"The device was full, not fragmented: {exact_size(wanted)} more did not fit", None


def memory_leak(run: RecordedRun) -> Finding | None:
    if not (found := _leaking(run)):
        return None
    rank, leak, runs_out_at = found[0]
    since, planned = rank.start_step + leak.since, rank.value(catalog.PLANNED_STEPS)
    evidence = [f"{_WHERE[leak.where]} grew steadily from step {since:,}, by {exact_size(leak.grown)} in all"]
    if runs_out_at is not None:
        after = f", after the planned end at step {int(planned):,}" if planned and planned < runs_out_at else ""
        evidence.append(f"At that rate memory runs out at about step {runs_out_at:,}{after}")
    ranks = list(dict.fromkeys(each.rank for each in found))
    named = [] if len(ranks) == len(run.ranks) else ranks
    where = f", on {rank_and_host(*named)}" if named else ""
    headline = f"Memory leak: {exact_size(leak.rate)} more in each step{where}"
    return blame(named, headline, evidence, _ADVICE[leak.where])


def why_unchecked(run: RecordedRun) -> str | None:
    return (
        None if all(leaks.is_long_enough(_readings(rank)) for rank in run.ranks) else "its memory was read too seldom"
    )


def _rest(whole: object, held: tuple[int | None, ...]) -> int | None:
    known = [each for each in held if each is not None]
    is_known = isinstance(whole, int | float) and len(known) == len(held) and sum(known) <= whole < 2**62
    return int(whole - sum(known)) if is_known and isinstance(whole, int | float) else None


def _readings(rank: Rank) -> list[leaks.Usage]:
    return [leaks.Usage(*map(int, row)) for row in rank.usage.columns().T.tolist()]


def _leaking(run: RecordedRun) -> list[_Leaking]:
    """The one that runs out first comes first. The ranks of one machine use up its memory together."""
    every = [(rank, leak) for rank in run.ranks for leak in leaks.leaks(_readings(rank))]
    found = []
    for rank, leak in every:
        if leak.where == "device":
            capacity, peak = rank.reading and rank.reading.device_memory, rank.value(catalog.MEMORY_PEAK)
            room, rate = capacity - peak if capacity and peak else None, leak.rate
        else:
            beside = (each for other, each in every if other.header.host == rank.header.host and each.where != "device")
            room, rate = rank.value(catalog.HOST_MEMORY_AVAILABLE), sum(each.rate for each in beside)
        found.append(_Leaking(rank, leak, None if room is None else rank.latest.step + int(max(0, room) / rate)))
    return sorted(found, key=lambda each: (each.runs_out_at is None, each.runs_out_at))
