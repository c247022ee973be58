"""All that a hook or the API may know of the process's runs, or ask of them."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from otel_train._internal.core.emitter import Emitter
    from otel_train._internal.core.facts import Script
    from otel_train._internal.core.pending import Value
    from otel_train._internal.host.job.identity import Assignment
    from otel_train._internal.profiling.director import Director
    from otel_train._internal.readers.device_steps import DeviceSteps
    from otel_train._internal.runtime.options import Providers, RunOptions
    from otel_train._internal.runtime.threads import ThreadState
    from otel_train._internal.schema.settings import Settings


class RunControl(Protocol):
    enabled: bool
    emit: Emitter  # for facts that count whichever thread they come from; other facts go to `ThreadState.emit`
    training_thread: ThreadState
    started: int  # how many runs have reached a first step
    active_run: int | None  # which of those is going on, from 1
    rank: int | None  # of the active run
    options: RunOptions | None  # given to `init`; None for an inferred run
    raising: bool  # hooks must call `stop_if_nonfinite`
    device_steps: DeviceSteps  # times the current run's steps on the accelerator
    profiling: Director | None  # hooks must tell it of each step
    before_update: Callable[[Emitter], None] | None  # hooks must call it before they emit one

    # For hooks to set.
    providers: Providers  # an instrumentor's, for runs with none of their own
    assignment: Assignment | None  # a driver's, for this worker
    unseen_steps: str | None  # what to add to the script, said at exit if no run has begun
    times_peer_waits: bool  # they set `ThreadState.waiting`
    weights_are_finite: Callable[[int], bool | None] | None  # given the size of the save that has just ended
    describe_script: Callable[[], tuple[Script, Callable[[Emitter], None] | None]] | None  # with `before_update`
    before_end: Callable[[], None] | None  # emits what only a later hook would have seen

    def settings(self) -> Settings:
        """The settings that a run would get if it began now."""

    def check_in(self, thread: ThreadState, training: bool = False) -> None:
        """Call when `thread.must_check_in` is set. `training` says that a step is under way, which starts the run."""

    def expect_training(self) -> None:
        """The script has made an optimizer or a DDP wrapper, so from now on a hang or a failure is a training's."""

    def expect_peers(self) -> None:
        """The script is joining a process group, as an inference server may too."""

    def train_on_this_thread(self) -> None: ...

    def stop_if_nonfinite(self, latest: Value | None) -> None:
        """Raises for the value just emitted, or for an earlier one that has only now come from the device."""

    def out_of_memory(self, message: str) -> None: ...

    def is_inferred(self) -> bool:
        """Whether a run is going on that hooks may end: one not begun by `init`, and outside any marked scope."""

    def split(self) -> bool:
        """End an inferred run, since another model is about to train. False once they have come too thick."""

    def begin(self, options: RunOptions) -> None: ...

    def finish(self, error: BaseException | None = None, wait: bool = True) -> None:
        """End the run. With `wait`, also wait for its telemetry to be flushed."""

    def interrupt(self, cause: str) -> None:
        """End the run as interrupted and flush, from any thread. The process is about to be killed."""

    def launch_span(self, name: str) -> AbstractContextManager[dict[str, str]]:
        """For a driver that trains nothing itself. Gives the variables that make it the parent of a worker's run."""
