"""Maps a run's figures to metrics and attributes."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, TypeAlias

from otel_train._internal.core.facts import MAX_HYPERPARAMETERS, Attribute
from otel_train._internal.core.figures.snapshot import Figures
from otel_train._internal.host.job.identity import Identity
from otel_train._internal.schema import catalog
from otel_train._internal.schema.catalog import Metric
from otel_train._internal.schema.record_format import Code
from otel_train._internal.schema.sources import SPEED_CHECK, STALL_CHECK, estimates

if TYPE_CHECKING:
    from otel_train._internal.hardware.gpus import GpuSample

Attributes: TypeAlias = dict[str, Attribute]
Point: TypeAlias = tuple[Metric, float | None, Attributes]


def known(attributes: Mapping[str, Attribute | None]) -> Attributes:
    return {name: value for name, value in attributes.items() if value is not None}


def common_attributes(identity: Identity) -> Attributes:
    return {catalog.RUN_ID: identity.run_id, catalog.RUN_NAME: identity.name, catalog.RANK: identity.rank}


def info_attributes(identity: Identity, figures: Figures) -> Attributes:
    role = figures.role
    return known(
        {
            catalog.HOST: identity.host,
            catalog.FRAMEWORK: figures.framework,
            catalog.WORLD_SIZE: identity.world_size,
            catalog.LOCAL_RANK: identity.local_rank,
            catalog.NODE_RANK: identity.node_rank,
            catalog.RESTARTS: identity.restarts,
            catalog.ROLE_DATA: role.data if role else None,
            **_pipeline_attributes(figures),
            catalog.ROLE_TENSOR: role.tensor.place if role and role.tensor else None,
            catalog.ROLE_CONTEXT: role.context.place if role and role.context else None,
            catalog.ROLE_NAME: identity.role,
            catalog.PIPELINE_SIZE: role.pipeline.ranks if role and role.pipeline else None,
            catalog.DEVICE_NAME: figures.devices.name if figures.devices else None,
            catalog.PARAMETERS: figures.parameters.size if figures.parameters else None,
            catalog.TRAINABLE_PARAMETERS: figures.parameters.trainable if figures.parameters else None,
            catalog.CURRENCY: None if figures.price_per_hour is None else figures.currency,
            catalog.JOB_ID: identity.job.id,
            catalog.JOB_KEY: identity.job.key,
            catalog.JOB_ATTEMPT: identity.job.attempt,
            catalog.RESTARTS_LEFT: identity.job.restarts_left,
            catalog.JOB_ARRAY_ID: identity.job.array_id,
            catalog.JOB_ARRAY_TASK: identity.job.array_task,
            catalog.JOB_PARTITION: identity.job.partition,
            catalog.JOB_ACCOUNT: identity.job.account,
            catalog.JOB_USER: identity.job.user,
            catalog.NAMESPACE: identity.job.namespace,
            catalog.TEAM: identity.job.team,
            catalog.OWNER: identity.job.owner,
            **{catalog.filled(catalog.SOURCE, figure): source for figure, source in figures.sources.items()},
            catalog.ESTIMATES: ",".join(estimates(figures.sources)) or None,
            **{catalog.filled(catalog.WITHDRAWN, figure): reason for figure, reason in figures.withdrawn.items()},
        }
    )


def setup_attributes(hyperparameters: Mapping[str, Attribute | None], code: Code | None) -> Attributes:
    """For the run's span."""
    first = itertools.islice(hyperparameters.items(), MAX_HYPERPARAMETERS)
    found = {catalog.filled(catalog.HYPERPARAMETER, name): value for name, value in first}
    if code is not None:
        found |= {catalog.filled(catalog.VERSION, name): version for name, version in code.versions.items()}
        found |= {catalog.COMMIT: code.commit, catalog.DIRTY: code.dirty}
    return known(found)


def _pipeline_attributes(figures: Figures) -> Attributes:
    return {catalog.ROLE_PIPELINE: figures.stages.share.place} if figures.stages else {}


def points(figures: Figures) -> Iterator[Point]:
    """Without the attributes that all metrics share. A value of None is not exported."""
    recent, health, running = figures.recent, figures.health, figures.state == "running"
    for metric, value in (
        (catalog.STEPS, figures.steps),
        (catalog.SAMPLES, figures.samples),
        (catalog.TOKENS, figures.tokens),
        (catalog.GENERATED_TOKENS, figures.generated_tokens),
        (catalog.ENVIRONMENT_STEPS, figures.environment_steps),
        (catalog.FLOPS, figures.flops),
        (catalog.NONFINITE_STEPS, health.nonfinite_steps),
        (catalog.FIRST_NONFINITE_STEP, health.first_nonfinite_step),
        (catalog.SKIPPED_STEPS, health.skipped_steps),
        *((kind.counter, count) for kind, count in health.anomaly_counts.items() if kind.counter),
        (catalog.PEER_WAIT_TIME, figures.peer_wait),
        (catalog.CURRENT_PEER_WAIT, figures.current_peer_wait if running else None),
        (catalog.LOSS, figures.loss),
        (catalog.LOSS_SCALE, figures.loss_scale),
        (catalog.GRADIENT_NORM, figures.gradient_norm),
        (catalog.STEP_THROUGHPUT, recent.steps),
        (catalog.SAMPLE_THROUGHPUT, recent.samples),
        (catalog.TOKEN_THROUGHPUT, recent.tokens),
        (catalog.GENERATED_TOKEN_THROUGHPUT, recent.generated_tokens),
        (catalog.FLOP_THROUGHPUT, recent.flops),
        (catalog.MFU, figures.mfu(recent)),
        (catalog.HFU, figures.hfu(recent)),
        (catalog.RUN_STEP, figures.step_number if figures.steps else None),
        (catalog.PLANNED_STEPS, figures.planned_steps),
        (catalog.ELAPSED_TIME, figures.elapsed),
        (catalog.IDLE_TIME, health.idle_time if running and STALL_CHECK not in figures.withdrawn else None),
        (catalog.STALL_THRESHOLD, health.stall_threshold if running else None),
        (catalog.REMAINING_TIME, figures.remaining_time if running else None),
        (catalog.EPOCH_REMAINING_TIME, figures.epoch_remaining_time if running else None),
        (catalog.TIME_TO_LIMIT, figures.time_to_limit if running else None),
        (catalog.DEVICE_TIME, figures.device_time),
        (catalog.PROJECTED_DEVICE_TIME, figures.projected_device_time),
        (catalog.COST, figures.cost(figures.device_time)),
        (catalog.PROJECTED_COST, figures.cost(figures.projected_device_time)),
        *zip(catalog.DEVICE_MEMORY, figures.memory or (), strict=False),
        (catalog.CHECKPOINT_AGE, figures.checkpoint_age),
        (catalog.CHECKPOINT_SIZE, figures.checkpoint_size),
    ):
        yield metric, value, {}
    yield (
        catalog.MODEL_PARAMETERS,
        figures.parameters.size if figures.parameters else None,
        _pipeline_attributes(figures),
    )
    for state in catalog.STATES:
        yield catalog.RUN_STATUS, int(state == figures.state), {catalog.RUN_STATE: state}
    for phase, seconds in figures.phases.items():
        yield catalog.PHASE_TIME, seconds, {catalog.PHASE_NAME: phase}
    for (index, group), rate in figures.learning_rates.items():
        yield catalog.LEARNING_RATE, rate, {catalog.OPTIMIZER_INDEX: index, catalog.OPTIMIZER_GROUP: group}
    for kind, step in {each.cause.kind: each.step for each in reversed(health.mistakes)}.items():
        yield catalog.MISTAKE_STEP, step, {catalog.MISTAKE_KIND: kind}
    for name, count in health.nonfinite_values.items():
        yield catalog.NONFINITE_VALUES, count, {catalog.SCALAR_NAME: name}
    for name, scalar in figures.scalars.items():
        yield catalog.SCALAR, scalar, {catalog.SCALAR_NAME: name}
    if SPEED_CHECK not in figures.withdrawn:
        yield from _speed_points(figures)


def _speed_points(figures: Figures) -> Iterator[Point]:
    """Only while a finding stands, since a rank has no series to spare."""
    speed = figures.speed
    for event, steps, _ in speed.causes:
        kind = event.removeprefix("training.")
        yield catalog.SPEED_FINDING_STEP, figures.start_step + steps, {catalog.SPEED_FINDING_KIND: kind}
        if event == catalog.COMPILE_BOUND_EVENT and speed.recompilations is not None:
            yield catalog.RECOMPILATIONS, sum(speed.recompilations.values()), {}
        if event == catalog.MEMORY_LEAK_EVENT and (parts := speed.memory_parts):
            place = "host" if parts.on_host else "device"
            for part, size in parts.by_name().items():
                yield catalog.MODEL_MEMORY, size, {catalog.MODEL_MEMORY_PART: part, catalog.MODEL_MEMORY_PLACE: place}


def gpu_attributes(uuid: str, name: str | None) -> Attributes:
    return known({catalog.HW_ID: uuid, catalog.HW_NAME: name, catalog.HW_TYPE: "gpu"})


def gpu_points(gpu: GpuSample, attributes: Attributes) -> Iterator[Point]:
    for (metric, own), value in gpu.values.items():
        yield metric, value, {**attributes, own[0]: own[1]} if own else attributes
