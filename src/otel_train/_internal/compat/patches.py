"""Everything that we change in the interpreter and the OpenTelemetry SDK. docs/reference.md prints this table.

A patch must buy a promise to users that no public hook can keep. One figure more is not enough: withdraw the figure.
A framework's own functions are not here, since each `Probe` undoes its own.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

PATCHES: list[Patch] = []
_UNDOABLE: list[Undoable] = []


class Undoable:
    """Something that `uninstrument()` takes back, and that the next run puts in place again."""

    def __init__(self, guards_export: bool = False) -> None:
        """With `guards_export` it stays while telemetry of ours is still on its way, or its export is failing."""
        self.guards_export = guards_export
        self._undoing: list[Callable[[], None]] = []
        _UNDOABLE.append(self)

    @property
    def applied(self) -> bool:
        return bool(self._undoing)

    def on_undo(self, action: Callable[[], None]) -> None:
        self._undoing.append(action)


class Patch(Undoable):
    def __init__(self, change: str, promise: str, why: str, guards_export: bool = False) -> None:
        """What is changed, the promise that it buys, and why no plainer way would do."""
        super().__init__(guards_export)
        self.change, self.promise, self.why = change, promise, why
        PATCHES.append(self)

    def replace(self, owner: Any, name: str, replacement: Any) -> None:
        # Weakly: a sweep may give each run a provider of its own.
        original, reference = vars(owner).get(name), weakref.ref(owner)
        setattr(owner, name, replacement)

        def put_back() -> None:
            # If someone has wrapped ours since, theirs stays, and ours goes on passing calls through.
            if (patched := reference()) is not None and vars(patched).get(name) is replacement:
                if original is None:
                    delattr(patched, name)
                else:
                    setattr(patched, name, original)

        self.on_undo(put_back)


def undo_all(export_is_idle: bool) -> None:
    for each in _UNDOABLE:
        while each._undoing and (export_is_idle or not each.guards_export):
            each._undoing.pop()()


SIGNALS = Patch(
    change="SIGTERM, SIGINT, SIGHUP, SIGUSR1 and SIGUSR2 get a handler wherever they would kill the process outright. "
    "`signal.getsignal` and `signal.signal` still show the default action.",
    promise="A preempted job reports its last steps and its ending. It then dies of the same signal.",
    why="The default action sends nothing. The handler is hidden since Lightning, for one, calls any handler that it "
    "finds, and ours would end the process before the checkpoint is saved.",
)
PROVIDERS = Patch(
    change="Once a framework is imported, the script may set OpenTelemetry's global providers, though "
    "`opentelemetry-instrument` has set them already. Our telemetry stays with the launcher's.",
    promise="A trainer that sets up OpenTelemetry for itself, as Megatron does, keeps getting its own telemetry.",
    why="OpenTelemetry lets each be set only once, so the trainer's exporters would get nothing.",
)
WAKE_UP = Patch(
    change="A thread reads signals from Python's wake-up descriptor. `signal.set_wakeup_fd` is wrapped, "
    "to hand that descriptor to a script that asks for it.",
    promise="A rank that is blocked in a collective still reports its ending, and dies on SIGTERM. "
    "The signal handlers of `asyncio` work as before.",
    why="A Python handler does not run during a collective. A process has only one wake-up descriptor, "
    "and Python does not tell its owner when another takes it.",
)
EXITS = Patch(
    change="`sys.exit`, `exit`, `quit` and `os._exit` are wrapped.",
    promise="A script that leaves by `os._exit` still reports its ending and its last checkpoint. "
    "A script that exits in the middle of its loop is seen to have stopped early.",
    why="`os._exit` skips `atexit`. By the time that `atexit` runs, the stack no longer shows where the script left.",
)
EXIT_CODE = Patch(
    change="From the first sign of a training, reading the `code` of a `SystemExit` goes through a property of ours.",
    promise="A script that ends with `raise SystemExit(1)` is reported as failed, and not as completed.",
    why="Python gives the exit code neither to `atexit` nor to `sys.excepthook`.",
)
CRASHES = Patch(
    change="`faulthandler` is switched on, unless the script or a native library already handles crashes. "
    "Its `is_enabled` and `disable` act as if it were off, and its `enable` hands it to the script.",
    promise="After a segmentation fault or an abort, the report shows the Python line on which the rank crashed.",
    why="No Python code runs after a crash. `faulthandler` is shown as off since Ray, for one, would otherwise not "
    "switch it on, and the stack would be missing from Ray's log.",
)
SWITCH_INTERVAL = Patch(
    change="In a loop that spends over a tenth of its time in Python code of under 5 ms at a stretch, "
    "`sys.setswitchinterval` is set to 0.15 ms for up to 5 ms before each sample of the stack.",
    promise="[The lines that take the time](speed.md#the-lines-that-take-the-time) are right for such code too.",
    why="Another thread gets the interpreter's lock only after such code has ended, and so would never see it.",
)
LAUNCHER = Patch(
    change="In the process of `opentelemetry-instrument`, its parser is not shown the script's arguments. "
    "The script then replaces that process, and the patch with it.",
    promise="A script starts with its command line unchanged.",
    why="The parser would refuse a script's `--config` or `--log` as an ambiguous short form of its own flags, "
    "unless the user knew to put `--` before `python`.",
)
CHILDREN = Patch(
    change="With `opentelemetry-instrumentation` before 0.63b0, its start-up folder is put back on `PYTHONPATH`.",
    promise="`opentelemetry-instrument torchrun ...` instruments every worker.",
    why="Those releases take the folder off, so that no child process is instrumented. Later releases need no patch.",
)
SDK_START = Patch(
    change="Signals are blocked while `opentelemetry-instrument` sets up the SDK. The patch then removes itself.",
    promise="A script that blocks SIGTERM while it saves a checkpoint is not killed halfway.",
    why="The SDK's threads would take the signal. A thread gets its mask of signals when it starts, "
    "and these threads start before any instrumentor is loaded.",
)
SDK_REQUIREMENTS = Patch(
    change="`opentelemetry-instrument` remembers its latest check of a package's requirements. This is never undone.",
    promise="This package's share of a program's [start-up](performance.md#start-up) stays within its limit.",
    why="The same metadata would be parsed again for each of this package's instrumentors.",
)
GRPC = Patch(
    change="A gRPC exporter that `opentelemetry-instrument` or this package makes gets a channel written in Python, "
    "whose debug messages are kept out of `hpack`'s log. This is never undone.",
    promise="Forked loader workers don't crash, and can use gRPC themselves.",
    why="gRPC's native library does not survive a fork, and the exporters take no channel as an argument.",
)
SDK_RANDOM = Patch(
    change="The SDK and its exporters get a random generator of their own, in place of the `random` module.",
    promise="A seeded script draws the same random numbers with telemetry as without.",
    why="The SDK draws span ids, exemplars and the waits between retries from the script's generator. "
    "It has no setting for the waits.",
    guards_export=True,
)
SDK_RESOURCE = Patch(
    change="A provider's resource gets a `service.instance.id` if it has none. An id that other ranks may share gets "
    "the rank appended. This is never undone.",
    promise="Each rank has [an instance of its own](ranks.md#each-ranks-instance), so Prometheus takes its metrics.",
    why="The SDK makes an id only from 1.43. A resource can't be changed, and is made before the rank is known.",
)
SDK_LOGGERS = Patch(
    change="A filter on the exporters' loggers turns their warnings into one line, unless they log at DEBUG.",
    promise="A collector that is down gets one warning. With no collector on the default address, exit is not delayed.",
    why="The exporters log every retry of every export, and a provider's flush does not say why it failed.",
    guards_export=True,
)
SDK_RETRIES = Patch(
    change="At exit, the OTLP exporters wait only 0.3 s between retries.",
    promise="A run's ending reaches a collector that has just come back from an outage.",
    why="The wait doubles with each retry, so it soon outlasts `OTEL_TRAIN_EXIT_TIMEOUT`. It has no setting.",
    guards_export=True,
)
SDK_GREENLETS = Patch(
    change="gevent loads its event loop just before it patches threads. "
    "Under gevent, the SDK's batch processors and metric readers export on a real thread of ours. "
    "Its HTTP exporters use a connection for one export only. "
    "After the last `atexit` handler, other threads that wait in gevent are stopped.",
    promise="A script that uses gevent reports its last steps and its ending, and neither hangs nor crashes.",
    why="Two threads that load the loop at once deadlock. "
    "The SDK exports from greenlets, which hold its lock until the script next yields. At exit it never does. "
    "A socket works only on the thread that opened it. "
    "A thread that wakes in gevent while Python shuts down crashes the process.",
    guards_export=True,
)
SDK_EXIT = Patch(
    change="The providers' `atexit` handlers are unregistered, and this package shuts the providers down.",
    promise="A dead collector delays exit by `OTEL_TRAIN_EXIT_TIMEOUT` at most.",
    why="The SDK's own shutdown would wait for 12 to 40 s, since its timeouts don't hold.",
    guards_export=True,
)
