"""What `init` and the hooks tell the runtime about the runs to come."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from otel_train._internal.schema.settings import Settings, from_environment

if TYPE_CHECKING:
    from otel_train._internal.core.emitter import Emitter
    from otel_train._internal.core.facts import Attribute, MemoryParts, Parameter, Script
    from otel_train._internal.core.run import Run
    from otel_train._internal.host.job.identity import Assignment

Providers: TypeAlias = tuple[Any, Any, Any]  # tracer, meter, logger


class FromHooks:
    providers: Providers = (None, None, None)  # an instrumentor's, for runs with none of their own
    assignment: Assignment | None = None  # a driver's, for this worker
    unseen_steps: str | None = None  # what to add to the script, said at exit if no run has begun
    times_peer_waits = False  # they set `ThreadState.waiting`
    times_compilation = False
    memory_parts: Callable[[], MemoryParts | None] = staticmethod(lambda: None)
    weights_are_finite: Callable[[int], bool | None] | None = None  # given the size of the save that has just ended
    describe_script: Callable[[], tuple[Script, Callable[[Emitter], None] | None]] | None = None  # with `before_update`
    before_end: Callable[[], None] | None = None  # emits what only a later hook would have seen
    await_saves: Callable[[], None] | None = None  # those in the background that have just been written


class RunOptions(NamedTuple):
    """The arguments of `init`."""

    settings: Mapping[str, Any] = {}  # these override the environment's
    start_step: int | None = None
    rank: int | None = None
    world_size: int | None = None
    parameters: Parameter | None = None
    hyperparameters: Mapping[str, Attribute] = {}
    profiler: Any = None
    providers: Providers = (None, None, None)

    def all_settings(self) -> tuple[Settings, list[str]]:
        """The environment's settings with `init`'s on top, and warnings about bad variables."""
        found, warnings = from_environment(os.environ)
        return found._replace(**self.settings), warnings

    def apply_to(self, run: Run) -> None:
        """These override what the hooks have inferred."""
        if self.start_step is not None:
            run.steps.start_after(self.start_step, None)
        trained = run.trained
        trained.declared_parameters = self.parameters or trained.declared_parameters
        # Ours go first, since only the first 100 are exported.
        trained.hyperparameters = {**self.hyperparameters, **trained.hyperparameters, **self.hyperparameters}
