"""Which line of the script a stack is charged to."""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterable
from types import CodeType, FrameType

from otel_train._internal.core.speed.lines import Place
from otel_train._internal.host import pauses, stacks
from otel_train._internal.util.diagnostics import printable
from otel_train._internal.util.redaction import redacted_path

_MAX_CODES = 8192
# The model's work, or a wait for it, that no hook marks while it lasts. And profiling, which is ours.
_MODEL_WORK = (
    "torch.autograd",
    "torch.profiler",
    "jax._src.array",
    "tensorflow.python.eager",
    "otel_train._internal.adapters.torch.model.compiled",
    "otel_train._internal.profiling",
)
_MODEL_FUNCTIONS = {
    "jax._src.api": ("block_until_ready", "device_get"),
    "keras.src.backend": ("function", "iterator_step", "one_step_on_data", "train_step"),
    "torch.amp.grad_scaler": ("step",),
}


class _Role(enum.Enum):
    OWN, LIBRARY, MODEL, UPDATE, DATA = range(5)


class Places:
    def __init__(self) -> None:
        self._roles: dict[int, tuple[_Role, CodeType]] = {}  # by id, since a code object is slow to hash
        self._syncs: dict[Place, bool] = {}  # whether the line waits for a device. Its bytecode is slow to read

    def of(self, frames: list[FrameType], phase: str, accelerated: bool) -> Place | None:
        """The innermost line of the script's own, unless the time is the model's."""
        own, in_closure = None, False
        for frame in reversed(frames):
            role, code = self._roles.get(id(frame.f_code)) or self._learn(frame)
            if role is _Role.MODEL or (role is _Role.UPDATE and not in_closure):
                return None
            own = own or (frame if role is _Role.OWN else None)
            in_closure = in_closure or (own is not None and "closure" in code.co_name)
            phase = "data" if role is _Role.DATA else phase
        if own is None or (line := own.f_lineno) is None:
            return None
        found = place(own.f_code.co_filename, line, own.f_code.co_name, phase)
        if accelerated and phase != "data" and found not in self._syncs:
            self._syncs[found] = pauses.syncs([own])
        return None if self._syncs.get(found) else found

    def _learn(self, frame: FrameType) -> tuple[_Role, CodeType]:
        if len(self._roles) >= _MAX_CODES:
            self._roles.clear()
            self._syncs.clear()
        found = self._roles[id(frame.f_code)] = _role_of(frame), frame.f_code
        return found


def _role_of(frame: FrameType) -> _Role:
    code = frame.f_code
    named = (module for module, names in _MODEL_FUNCTIONS.items() if code.co_name in names)
    if stacks.is_in(frame, (*_MODEL_WORK, *named)):
        return _Role.MODEL
    if phase := stacks.phase_of([frame]):
        return _Role.DATA if phase == "data" else _Role.UPDATE
    return _Role.OWN if _is_own(code.co_filename) and not stacks.is_ours(frame) else _Role.LIBRARY


def _is_own(file: str) -> bool:
    """Generated code, such as a dataclass's, has no line to go and look at."""
    return not (stacks.is_library(file) or file.startswith(("<eval_with_key", "<lambda", "<attrs", "<namedtuple")))


def in_a_worker(lines: Iterable[stacks.Line]) -> Place | None:
    own = [line for line in lines if _is_own(line.file)]
    return place(*own[-1], "data") if own else None


@functools.lru_cache(maxsize=1024)
def place(file: str, line: int, function: str, phase: str) -> Place:
    return Place(printable(redacted_path(file), 400), line, printable(function, 120), phase)
