"""Everything that we change in the interpreter and the OpenTelemetry SDK, with its reason and its undo.

A framework's own functions are not here: each `Probe` undoes its own. `uninstrument()` runs the undos below once no
instrumentor is attached and no run is going on, if it is called on the main thread.
The next run applies the patches again.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

PATCHES: list[Patch] = []


class Patch:
    def __init__(self, target: str, reason: str, undo: str, guards_export: bool = False) -> None:
        """With `guards_export` it stays while telemetry of ours is still on its way, or its export is failing."""
        self.target, self.reason, self.undo, self.guards_export = target, reason, undo, guards_export
        self._undoing: list[Callable[[], None]] = []
        PATCHES.append(self)

    @property
    def applied(self) -> bool:
        return bool(self._undoing)

    def on_undo(self, action: Callable[[], None]) -> None:
        self._undoing.append(action)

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
    for patch in PATCHES:
        while patch._undoing and (export_is_idle or not patch.guards_export):
            patch._undoing.pop()()


EXITS = Patch(
    "`sys.exit`, `exit`, `quit` and `os._exit`",
    "`atexit` cannot see an exit code, and `os._exit` skips it. "
    "Wrapped at import, since `sys.exit(main())` looks the function up first.",
    "The originals are put back.",
)
EXIT_CODE = Patch(
    "The attribute `code` of `SystemExit`, from the first sign of a training",
    "Nothing else shows whether `raise SystemExit(main())` ends in success or in failure.",
    "The original is put back.",
)
WAKE_UP = Patch(
    "`signal.set_wakeup_fd`",
    "The script must not see our wake-up descriptor. Wrapped at import, since scripts import it by name.",
    "The original is put back.",
)
SIGNALS = Patch(
    "The wake-up descriptor, `signal.signal`, `signal.getsignal`, and handlers where the default would kill",
    "SIGTERM would end the process with nothing flushed, and a Python handler does not run during a collective.",
    "The originals and the default actions are put back, and our thread ends.",
)
CRASHES = Patch(
    "`faulthandler`, unless it is on or a native library handles crashes; and its `enable`, `disable` and `is_enabled`",
    "A rank that crashes can't report it, so its Python stack goes to a file. The script sees it as off.",
    "It is switched off, and the originals are put back.",
)
GARBAGE = Patch(
    "A callback in `gc.callbacks`, from the first step",
    "Nothing else times the garbage collector.",
    "It is removed.",
)
NOTEBOOK = Patch(
    "IPython's `pre_run_cell` and `post_run_cell` events",
    "A kernel keeps running after a training, so a run ends with its cell.",
    "Our callbacks are unregistered.",
)
CHILDREN = Patch(
    "`PYTHONPATH`",
    "Older releases of `opentelemetry-instrument` take themselves off it, and so miss torchrun's workers.",
    "The folder is taken off again.",
)
SDK_START = Patch(
    "The SDK's set-up under `opentelemetry-instrument`",
    "Its threads would take signals that the script blocks. "
    "Its check of a package's requirements is also made once, not for each instrumentor.",
    "It undoes itself when the set-up is over. That check is not made again.",
)
SDK_RANDOM = Patch(
    "`random` in the SDK's and the exporters' modules",
    "They draw ids and retry jitter from the generator that the script has seeded.",
    "The originals are put back.",
    guards_export=True,
)
SDK_LOGGERS = Patch(
    "A filter on the exporters' loggers",
    "They log every retry of every signal.",
    "The filter is removed.",
    guards_export=True,
)
SDK_RETRIES = Patch(
    "The OTLP exporters' wait between retries",
    "At exit they would wait past our deadline, though the collector is back.",
    "The originals are put back.",
    guards_export=True,
)
SDK_EXIT = Patch(
    "The providers' `atexit` handlers",
    "A dead collector would delay exit by 12 to 40 s. We shut the providers down ourselves, against a deadline.",
    "They are registered again.",
    guards_export=True,
)
GRPC = Patch(
    "The channel of the gRPC exporters that `opentelemetry-instrument` or we make, and a filter on `hpack`'s log",
    "gRPC's native library can crash a forked loader worker, so they get a channel that is written in Python.",
    "None: the exporters keep it.",
)
LAUNCHER = Patch(
    "`sys.argv` and `execl`, in the process of `opentelemetry-instrument` itself",
    "Its parser would refuse a script's `--config` or `--log` as an ambiguous flag of its own.",
    "None is needed: the script replaces that process.",
)
