"""An OTLP gRPC endpoint on loopback that accepts everything, and trainings that export to it."""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

HOOKS_OFF = {"OTEL_PYTHON_DISABLED_INSTRUMENTATIONS": "torch,options"}
# An installed package has its bytecode, which a checkout must be allowed to write.
_LEFT_OUT = "OTEL_", "PYTHONDONTWRITEBYTECODE"
PLAIN_ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith(_LEFT_OUT)}
_records = tempfile.TemporaryDirectory()


class _AcceptAll(grpc.GenericRpcHandler):
    def __init__(self, kept: list[tuple[str, bytes]] | None) -> None:
        self._kept = kept

    def service(self, details: grpc.HandlerCallDetails) -> grpc.RpcMethodHandler:
        def accept(request: bytes, _: object) -> bytes:
            if self._kept is not None:
                self._kept.append((details.method, request))
            return b""

        return grpc.unary_unary_rpc_method_handler(accept)


@contextlib.contextmanager
def endpoint(kept: list[tuple[str, bytes]] | None = None) -> Iterator[str]:
    """`kept` gets each request's method and body."""
    server = grpc.server(ThreadPoolExecutor(2), handlers=[_AcceptAll(kept)])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"http://127.0.0.1:{port}"
    finally:
        server.stop(0)


def beside_python(program: str) -> str:
    return str(Path(sys.executable).with_name(program))


def instrumented(url: str, arguments: list[str], **variables: str) -> tuple[list[str], dict[str, str]]:
    """Python's command and environment under `opentelemetry-instrument`, with every default but where output goes."""
    output = {"OTEL_EXPORTER_OTLP_ENDPOINT": url, "OTEL_TRAIN_SUMMARY": "off", "OTEL_TRAIN_DIR": _records.name}
    command = [beside_python("opentelemetry-instrument"), sys.executable, *arguments]
    return command, {**PLAIN_ENVIRONMENT, **output, **variables}


def launch(url: str, arguments: list[str], stderr: int | None = None, **variables: str) -> subprocess.Popen:
    command, environment = instrumented(url, arguments, **variables)
    return subprocess.Popen(
        command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=stderr, text=True
    )
