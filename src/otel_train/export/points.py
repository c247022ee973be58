"""A run's figures under their public names."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, TypeAlias

from otel_train import catalog
from otel_train.catalog import Metric
from otel_train.core.facts import Attribute
from otel_train.core.figures import Figures
from otel_train.process.identity import Identity

if TYPE_CHECKING:
    from otel_train.hardware.nvml import GpuReading

Attributes: TypeAlias = dict[str, Attribute]
Point: TypeAlias = tuple[Metric, float | None, Attributes]


def known(attributes: dict[str, Attribute | None]) -> Attributes:
    return {name: value for name, value in attributes.items() if value is not None}


def common_attributes(identity: Identity) -> Attributes:
    return {catalog.RUN_ID: identity.run_id, catalog.RUN_NAME: identity.name, catalog.RANK: identity.rank}


def info_attributes(identity: Identity, figures: Figures) -> Attributes:
    return known(
        {
            catalog.HOST: identity.host,
            catalog.FRAMEWORK: figures.framework,
            catalog.WORLD_SIZE: identity.world_size,
            catalog.LOCAL_RANK: identity.local_rank,
            catalog.DEVICE_NAME: figures.devices.name if figures.devices else None,
            catalog.PARAMETERS: figures.parameters,
            catalog.JOB_ID: identity.job_id,
            **{catalog.filled(catalog.SOURCE, figure): source for figure, source in figures.sources.items()},
        }
    )


def points(identity: Identity, figures: Figures, gpus: list[GpuReading]) -> Iterator[Point]:
    """Each with only its own attributes. A value of None is not to be exported."""
    recent = figures.recent
    for metric, value in (
        (catalog.STEPS, figures.steps),
        (catalog.SAMPLES, figures.samples),
        (catalog.TOKENS, figures.tokens),
        (catalog.FLOPS, figures.flops),
        (catalog.NONFINITE_STEPS, figures.nonfinite_steps),
        (catalog.LOSS, figures.loss),
        (catalog.GRADIENT_NORM, figures.gradient_norm),
        (catalog.STEP_THROUGHPUT, recent.steps),
        (catalog.SAMPLE_THROUGHPUT, recent.samples),
        (catalog.TOKEN_THROUGHPUT, recent.tokens),
        (catalog.FLOP_THROUGHPUT, recent.flops),
        (catalog.MFU, figures.mfu(recent)),
        (catalog.RUN_STEP, figures.step_number if figures.steps else None),
        (catalog.PLANNED_STEPS, figures.planned_steps),
        (catalog.ELAPSED_TIME, figures.elapsed),
        (catalog.REMAINING_TIME, figures.remaining_time),
        (catalog.CHECKPOINT_AGE, figures.checkpoint_age),
        (catalog.CHECKPOINT_SIZE, figures.checkpoint_size),
    ):
        yield metric, value, {}
    yield catalog.RUN_INFO, 1, info_attributes(identity, figures)
    for state in catalog.STATES:
        yield catalog.RUN_STATUS, int(state == figures.state), {catalog.RUN_STATE: state}
    for phase, seconds in figures.phases.items():
        yield catalog.PHASE_TIME, seconds, {catalog.PHASE_NAME: phase}
    for (index, group), rate in figures.learning_rates.items():
        yield catalog.LEARNING_RATE, rate, {catalog.OPTIMIZER_INDEX: index, catalog.OPTIMIZER_GROUP: group}
    for name, scalar in figures.scalars.items():
        yield catalog.SCALAR, scalar, {catalog.SCALAR_NAME: name}
    for gpu in gpus:
        attributes = known({catalog.HW_ID: gpu.uuid, catalog.HW_NAME: gpu.name, catalog.HW_TYPE: "gpu"})
        for metric, value in gpu.values.items():
            yield metric, value, attributes
