"""Where a figure can come from, in the words of the summary and the report, and which of those are estimates."""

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
    ("loss", "returned"): Source("as the step gave it"),
    ("loss", "trainer"): Source("as the trainer had it"),
    ("loss", "log"): Source("as logged"),
    ("flops", "counted"): Source("counted"),
    ("flops", "flops_per_step"): Source("declared per step"),
    ("flops", "flops_per_token"): Source("declared per token"),
    ("flops", "transformer_formula"): Source("by the transformer formula", estimate=True),
    ("flops", "total_flos"): Source("the Trainer's total_flos, which leaves out attention", estimate=True),
    ("samples", "loader"): Source("samples from the loader's batch size", inferred=True),
    ("samples", "model_input"): Source("samples from the shape of the model's input", inferred=True),
    ("tokens", "embedding_input"): Source("tokens from the embedding's input", inferred=True),
    ("steps", "weights"): Source("steps from changes of the weights", inferred=True),
    ("planned_steps", "lr_schedule"): Source("planned steps from the learning-rate schedule", True, estimate=True),
    ("planned_steps", "progress_bar"): Source("planned steps from the progress bar", True, estimate=True),
    ("start_step", "lr_schedule"): Source("first step number from the learning-rate schedule", inferred=True),
    ("start_step", "optimizer"): Source("first step number from the optimizer's state", inferred=True),
}


def estimates(sources: Mapping[str, str]) -> list[str]:
    """The figures that are estimates."""
    return sorted(each[0] for each in sources.items() if each in SOURCES and SOURCES[each].estimate)


def described(figure: str, sources: Mapping[str, str]) -> str:
    return SOURCES[figure, sources[figure]].words


def named(figure: str) -> str:
    return {"mfu": "MFU", "flops": "FLOPs"}.get(figure, figure.replace("_", " "))
