"""Every name that the simulated device replaces. All are PyTorch's or Python's, and none is ours.

Tensors stay on the CPU for PyTorch and the frameworks. Only otel-train is told that they are on `cuda:0`.
"""

import sys
import uuid
from types import SimpleNamespace

import torch
from support.device.streams import COMPUTE

PLACE = torch.device("cuda", 0)
_MEMORY = {"current": 1 << 30, "peak": 1 << 30}
_Base = torch._C.TensorBase


class Event:
    gpu = None

    def __init__(self, enable_timing=False, blocking=False, interprocess=False):
        self._is_timed, self._number = enable_timing, None

    def record(self, stream=None):
        self._number = self.gpu.mark()

    def query(self):
        return self._number is None or self.gpu.has_ended(self._number)

    def synchronize(self):
        if self._number is not None:
            self.gpu.wait_for(self._number)

    def elapsed_time(self, end_event):
        """In milliseconds. The errors are those of `CUDAEvent.h`."""
        if not (self._is_timed and end_event._is_timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if None in (self._number, end_event._number):
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        if not (self.query() and end_event.query()):
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return 1000 * (self.gpu.timeline.end_of(end_event._number) - self.gpu.timeline.end_of(self._number))


def stand_in(gpu):
    _for_cuda(gpu)
    _for_tensors(gpu)
    _as_native_code()


def _for_cuda(gpu):
    Event.gpu = gpu
    stream = SimpleNamespace(device=PLACE, cuda_stream=0, synchronize=lambda: gpu.synchronize(COMPUTE))
    card = SimpleNamespace(name="Simulated GPU", major=9, minor=0, total_memory=80 << 30, uuid=uuid.uuid4())
    memory = {name: {"all": _MEMORY} for name in ("allocated_bytes", "reserved_bytes")}
    vars(torch.cuda).update(
        _initialized=True,
        Event=Event,
        current_device=lambda: PLACE.index,
        current_stream=lambda device=None: stream,
        get_device_properties=lambda device=None: card,
        is_current_stream_capturing=lambda: False,
        mem_get_info=lambda device=None: (card.total_memory - _MEMORY["current"], card.total_memory),
        memory_stats_as_nested_dict=lambda device=None: memory,
        synchronize=lambda device=None: gpu.synchronize(),
    )


def _is_asked_by_otel_train():
    return "/otel_train/" in sys._getframe(2).f_code.co_filename


def _is_on_device(tensor):
    return _Base.is_cpu.__get__(tensor) and "_is_host_copy" not in vars(tensor)


def _for_tensors(gpu):
    def told(name, answer):
        def get(tensor):
            is_told = _is_asked_by_otel_train() and _is_on_device(tensor)
            return answer if is_told else getattr(_Base, name).__get__(tensor)

        return property(get)

    def to(tensor, *arguments, **options):
        if not (_is_asked_by_otel_train() and _is_on_device(tensor) and arguments[:1] == ("cpu",)):
            return _Base.to(tensor, *arguments, **options)
        if not options.get("non_blocking"):
            gpu.synchronize(COMPUTE)
        copy = _Base.to(tensor, *arguments, **options, copy=True)
        copy._is_host_copy = True
        return copy

    def syncing(name, is_result):
        """Whole numbers are taken for a sampler's, and what an optimizer reads for its count: both are on the host."""

        def read(tensor):
            is_optimizers = sys._getframe(1).f_globals.get("__name__", "").startswith("torch.optim")
            if is_result(tensor.dtype) and _is_on_device(tensor) and not is_optimizers:
                gpu.synchronize(COMPUTE)
            return getattr(_Base, name)(tensor)

        return read

    for name, answer in {"device": PLACE, "is_cpu": False, "is_cuda": True}.items():
        setattr(torch.Tensor, name, told(name, answer))
    torch.Tensor.to = to
    for name in "item", "tolist", "__float__":
        setattr(torch.Tensor, name, syncing(name, lambda dtype: dtype.is_floating_point))
    torch.Tensor.__bool__ = syncing("__bool__", lambda dtype: dtype == torch.bool)


def _as_native_code():
    """CUDA and NCCL have no Python frames, so a stack ends at the line that called them."""
    current_frames = sys._current_frames

    def outside(top):
        frame = top
        while frame is not None:
            if frame.f_globals.get("__package__") == __package__:
                top = frame.f_back
            frame = frame.f_back
        return top

    sys._current_frames = lambda: {thread: seen for thread, top in current_frames().items() if (seen := outside(top))}
