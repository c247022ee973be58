"""`init` and `finish`."""

from __future__ import annotations

import os
from collections.abc import Collection
from contextlib import AbstractContextManager
from types import TracebackType
from typing import Any, Literal

from otel_train._internal.api.open_step import forget_open_steps
from otel_train._internal.api.transformer_flops import TransformerFlops
from otel_train._internal.core.facts import Attribute
from otel_train._internal.hooks.hyperparameters import flatten, is_configuration
from otel_train._internal.hooks.model_size import count_parameters
from otel_train._internal.runtime import RunOptions, runs
from otel_train._internal.schema import settings


class _RunScope(AbstractContextManager[None]):
    def __init__(self, options: RunOptions) -> None:
        self._options = options

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if runs.current.options is self._options:
            forget_open_steps()
            runs.finish(error)


def init(
    *,
    run_name: str | None = None,
    run_id: str | None = None,
    job_id: str | None = None,
    team: str | None = None,
    total_steps: int | float | str | None = None,
    start_step: int | None = None,
    samples_per_step: int | str | None = None,
    tokens_per_step: int | str | None = None,
    flops_per_step: float | str | None = None,
    flops_per_token: float | str | TransformerFlops | None = None,
    peak_flops: float | str | None = None,
    price_per_hour: float | str | None = None,
    currency: str | None = None,
    model: object = None,
    rank: int | None = None,
    world_size: int | None = None,
    hyperparameters: object = None,
    on_nonfinite: Literal["report", "raise"] | None = None,
    watch: str | Collection[str] | None = None,
    skip_checks: str | Collection[str] | None = None,
    inspect_step: int | str | None = None,
    spike_window: int | str | None = None,
    spike_tolerance: float | str | None = None,
    stall_timeout: float | str | None = None,
    first_step_timeout: float | str | None = None,
    evaluation_timeout: float | str | None = None,
    checkpoint_timeout: float | str | None = None,
    idle_timeout: float | str | None = None,
    end_hung_after: float | str | None = None,
    webhook_url: str | None = None,
    capture_config: bool | int | str | None = None,
    allow: str | Collection[str] | None = None,
    step_spans: Literal["auto", "all", "none"] | None = None,
    dir: str | os.PathLike[str] | None = None,
    profile: int | str | Collection[int | str] | None = None,
    profile_steps: int | str | None = None,
    profile_ranks: int | str | Collection[int] | None = None,
    profiler: Any = None,
    prometheus_port: int | str | None = None,
    prometheus_host: str | None = None,
    summary: bool | int | str | None = None,
    exit_timeout: float | str | None = None,
    strict: bool | int | str | None = None,
    tracer_provider: Any = None,
    meter_provider: Any = None,
    logger_provider: Any = None,
) -> AbstractContextManager[None]:
    """Describe the run that follows, ending any that is under way. Optional.

    The run lasts until `finish()`, the end of the `with` block or exit. An argument overrides the
    `OTEL_TRAIN_*` variable of the same name. A wrong one raises TypeError or ValueError.

    Args:
        start_step: Steps taken before this run; its first step has the next number.
        model: Anything with `parameters()` or `count_params()`, for the parameter count.
        hyperparameters: A mapping, a dataclass or an argparse namespace. What may be a secret is withheld.
        profiler: A running profiler of the script's own, whose `step()` is to be called after each step.
    """
    given = dict(locals())
    if isinstance(flops_per_token, TransformerFlops):
        given["flops_per_token"] = flops_per_token.model
    checked = {name: settings.checked_argument(name, given[name], row.form) for name, row in settings.TABLE.items()}
    chosen = {name: value for name, value in checked.items() if value is not None}
    if checked["flops_per_token"] is not None:
        chosen.setdefault("flops_per_step", None)  # or its environment variable would win over the argument
    if isinstance(flops_per_token, TransformerFlops):
        chosen["hardware_factor"] = flops_per_token.hardware / flops_per_token.model
    options = RunOptions(
        settings=chosen,
        start_step=settings.checked_argument("start_step", start_step, settings.WHOLE_NUMBER),
        rank=settings.checked_argument("rank", rank, settings.WHOLE_NUMBER),
        world_size=settings.checked_argument("world_size", world_size, settings.COUNT),
        parameters=None if model is None else count_parameters(model),
        hyperparameters=_hyperparameters(hyperparameters, checked["allow"]),
        profiler=profiler,
        providers=(
            _provider("tracer", tracer_provider),
            _provider("meter", meter_provider),
            _provider("logger", logger_provider),
        ),
    )
    if options.rank is not None and options.world_size is not None and options.rank >= options.world_size:
        raise ValueError(f"otel_train.init(rank={rank}, world_size={world_size}): rank must be below world_size")
    if profiler is not None and not callable(getattr(profiler, "step", None)):
        raise TypeError(f"otel_train.init(profiler=...): expected one with a step(), not {type(profiler).__name__}")
    if checked["flops_per_step"] is not None and checked["flops_per_token"] is not None:
        raise ValueError("otel_train.init: give flops_per_step or flops_per_token, not both")
    forget_open_steps()
    runs.begin(options)
    return _RunScope(options)


def finish() -> None:
    """End the run, print its summary and send its telemetry. A later step begins a new run."""
    forget_open_steps()
    runs.finish()


def _hyperparameters(configuration: object, allow: tuple[str, ...] | None) -> dict[str, Attribute]:
    if configuration is None:
        return {}
    if not is_configuration(configuration):
        raise TypeError(
            "otel_train.init(hyperparameters=...): expected a mapping, a dataclass or an argparse namespace, "
            f"not {type(configuration).__name__}"
        )
    return flatten(configuration, allowed=allow or settings.from_environment(os.environ)[0].allow or ())


def _provider(kind: str, provider: Any) -> Any:
    if provider is not None and not hasattr(provider, f"get_{kind}"):
        raise TypeError(
            f"otel_train.init({kind}_provider=...): expected an OpenTelemetry {kind.title()}Provider, "
            f"not {type(provider).__name__}"
        )
    return provider
