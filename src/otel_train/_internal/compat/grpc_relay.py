"""Exports over gRPC from a fresh interpreter, for a process that can't safely use its own."""

from __future__ import annotations

import contextlib
import functools
import importlib
import logging
import os
import pickle
import re
import signal
import subprocess
import sys
from typing import Any

from otel_train._internal.compat.grpc_start import EXPORTERS
from otel_train._internal.util import background


class Relay:
    """The training's side. The helper process starts with the first export, and exits when this one does."""

    def __init__(self) -> None:
        self._lock = background.lock()
        self._process: subprocess.Popen[bytes] | None = None

    def export(self, exporter: Any, data: Any) -> Any:
        kind = next(each for each in type(exporter).__mro__ if each.__module__.startswith("opentelemetry.exporter."))
        insecure = getattr(exporter, "_insecure", not hasattr(exporter, "_credentials"))
        options = exporter._endpoint, insecure, tuple(exporter._headers), exporter._timeout
        message = (kind.__module__, kind.__name__, *options), exporter._translate_data(data).SerializeToString()
        with self._lock:
            try:
                process = self._process = self._process or _start()
                assert process.stdin
                assert process.stdout
                pickle.dump(message, process.stdin)
                process.stdin.flush()
                complaint = pickle.load(process.stdout)
            except (OSError, EOFError, pickle.PickleError) as error:
                self._process, complaint = None, f"the process that exports for this one has failed: {error!r}"
        if complaint is None:
            return exporter._result.SUCCESS
        logging.getLogger(EXPORTERS).error("%s", complaint)
        return exporter._result.FAILURE


def _start() -> subprocess.Popen[bytes]:
    paths = [path for path in sys.path if not path.endswith("auto_instrumentation")]
    return subprocess.Popen(
        # The script's folder must not shadow what the relay imports.
        [sys.executable, "-c", f"import sys; del sys.path[0]; import {__name__} as relay; relay.serve()"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths))},
        start_new_session=True,
    )


class _LatestComplaint(logging.Handler):
    text = "the export has failed"

    def emit(self, record: logging.LogRecord) -> None:
        self.text = record.getMessage()


def serve() -> None:
    for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2"):  # a scheduler signals every process
        signal.signal(getattr(signal, name), signal.SIG_IGN)
    logging.getLogger(EXPORTERS).addHandler(complaint := _LatestComplaint())
    with contextlib.suppress(EOFError, OSError):
        while True:
            described, body = pickle.load(sys.stdin.buffer)
            exporter, request = _exporter(*described)
            request.ParseFromString(body)
            sent = exporter._export(None) is exporter._result.SUCCESS
            pickle.dump(None if sent else complaint.text, sys.stdout.buffer)
            sys.stdout.flush()


@functools.cache
def _exporter(module: str, name: str, endpoint: str, insecure: bool, headers: Any, timeout: float) -> tuple[Any, Any]:
    """A copy of the training's exporter, with certificates from the environment, and the request that it sends."""
    namespace = importlib.import_module(module)
    exporter = getattr(namespace, name)(endpoint=endpoint, insecure=insecure, headers=headers, timeout=timeout)
    request = next(kind for key, kind in vars(namespace).items() if re.fullmatch(r"Export.+ServiceRequest", key))()
    exporter._translate_data, exporter._count_data = lambda _: request, lambda _: 0
    return exporter, request
