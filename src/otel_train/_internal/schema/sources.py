"""Where a figure can come from, in the words of the summary and the report, and which of those are estimates.

What the script declares outranks what its trainer says. Then comes what the hooks observe, and last what is inferred.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple


class Source(NamedTuple):
    words: str
    inferred: bool = False  # the summary says how it was found
    estimate: bool = False


# By the figure, and the value of `training.source.<figure>`.
SOURCES = {
    ("loss", "backward"): Source("as passed to backward()"),
    ("loss", "returned"): Source("as returned by the step"),
    ("loss", "trainer"): Source("as reported by the trainer"),
    ("loss", "log"): Source("as logged"),
    ("flops", "counted"): Source("counted"),
    ("flops", "flops_per_step"): Source("declared per step"),
    ("flops", "flops_per_token"): Source("declared per token"),
    ("flops", "transformer_formula"): Source("by the transformer formula", estimate=True),
    ("flops", "total_flos"): Source("the Trainer's total_flos, which leaves out attention", estimate=True),
    ("flops", "trainer"): Source("the trainer's own estimate", estimate=True),
    ("samples", "loader"): Source("samples from the loader's batch size", inferred=True),
    ("samples", "model_input"): Source("samples from the shape of the model's input", inferred=True),
    ("tokens", "embedding_input"): Source("tokens from the embedding's input", inferred=True),
    ("steps", "weights"): Source("steps from changes of the weights", inferred=True),
    ("planned_steps", "lr_schedule"): Source("planned steps from the learning-rate schedule", True, estimate=True),
    ("planned_steps", "progress_bar"): Source("planned steps from the progress bar", True, estimate=True),
    ("start_step", "lr_schedule"): Source("first step number from the learning-rate schedule", inferred=True),
    ("start_step", "optimizer"): Source("first step number from the optimizer's state", inferred=True),
}
PREFETCH_WAIT = "prefetch_wait"  # withdrawn where the phase `data` may be only a part of the wait for data
# The detectors, by their keys among the withdrawn figures.
NONFINITE_CHECK, SPIKE_CHECK, DIVERGENCE_CHECK = "nonfinite_check", "spike_check", "divergence_check"
STALL_CHECK, MEMORY_CHECK, FORECAST = "stall_check", "memory_check", "forecast"
MISTAKE_CHECK, SPEED_CHECK, LINE_SAMPLER = "mistake_check", "speed_check", "line_sampler"
_OPTION = "option:"


def from_option(name: str) -> str:
    return _OPTION + name


def option_in(source: str) -> str | None:
    return source.removeprefix(_OPTION) if source.startswith(_OPTION) else None


def source_of(figure: str, source: str) -> Source:
    if (option := option_in(source)) is not None:
        return Source(f"{named(figure)} from the script's {option}", inferred=True, estimate=True)
    return SOURCES.get((figure, source), Source(source))


def estimates(sources: Mapping[str, str]) -> list[str]:
    """The figures that are estimates."""
    return sorted(figure for figure, source in sources.items() if source_of(figure, source).estimate)


def described(figure: str, sources: Mapping[str, str]) -> str:
    return source_of(figure, sources[figure]).words


def inferred(sources: Mapping[str, str]) -> list[str]:
    """In words, in the table's order."""
    order = [figure for figure, _ in SOURCES]
    found = [source_of(figure, sources[figure]) for figure in dict.fromkeys(order) if figure in sources]
    return [each.words for each in found if each.inferred]


def named(figure: str) -> str:
    return {"mfu": "MFU", "flops": "FLOPs"}.get(figure, figure.replace("_", " "))
