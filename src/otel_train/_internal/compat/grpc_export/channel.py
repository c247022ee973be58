"""As much of `grpc.Channel` as an OTLP exporter uses: calls with one request and one answer."""

from __future__ import annotations

import base64
import functools
import gzip
import importlib
import os
import struct
import time
import zlib
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

import grpc

from otel_train._internal.compat.grpc_export.endpoint import Endpoint
from otel_train._internal.util.background import gevent_has_patched

if TYPE_CHECKING:
    from otel_train._internal.compat.grpc_export.connection import Connection

# A server that is stopping may accept a connection and never greet it, while its successor would at once.
_FIRST_GREETING_SECONDS = 0.4
_IDLE_SECONDS = 20.0  # a router may drop an idle connection without a word
_LONGEST_CALL_SECONDS = 86_400.0
_CODES = {str(code.value[0]): code for code in grpc.StatusCode}
_BY_HTTP_STATUS = {
    "401": grpc.StatusCode.UNAUTHENTICATED,
    "403": grpc.StatusCode.PERMISSION_DENIED,
    "404": grpc.StatusCode.UNIMPLEMENTED,
    **dict.fromkeys(["429", "502", "503", "504"], grpc.StatusCode.UNAVAILABLE),
}
_COMPRESSIONS: dict[object, tuple[str, Callable[[bytes], bytes]]] = {
    grpc.Compression.Gzip: ("gzip", gzip.compress),
    grpc.Compression.Deflate: ("deflate", zlib.compress),
}


class CallFailed(grpc.RpcError):  # type: ignore[misc]
    def __init__(self, code: grpc.StatusCode, details: str, answer: dict[str, str] | None = None) -> None:
        super().__init__(details)
        self.code, self.details, self._answer = lambda: code, lambda: details, answer or {}

    def trailing_metadata(self) -> list[tuple[str, bytes]]:
        """The exporter looks here for how long the server wants it to wait."""
        return [(name, base64.b64decode(f"{text}==")) for name, text in self._answer.items() if name.endswith("-bin")]


class Channel:
    def __init__(self, exporter: Any) -> None:
        held = vars(exporter)
        is_secure = not held["_insecure"] if "_insecure" in held else "_credentials" in held
        self._endpoint = Endpoint(exporter._endpoint, is_secure, exporter._exporting.upper())
        self._encoding, self._compress = _COMPRESSIONS.get(held.get("_compression"), ("identity", bytes))
        self._agent = dict(held.get("_channel_options") or ()).get("grpc.primary_user_agent", "otel-train")
        self._idle: deque[tuple[Connection, int, float]] = deque()  # with the process that opened it, and since when

    def prepare(self) -> None:
        """Imports what a first export would. After Ctrl-C, an import can turn Python's exit by SIGINT into code 1."""
        importlib.import_module(f"{__package__}.connection")
        self._endpoint.prepare()

    def unary_unary(self, method: str, request_serializer: Callable[[Any], bytes], **_: Any) -> Callable[..., None]:
        return functools.partial(self._call, method, request_serializer)

    def close(self) -> None:
        while connection := self._take_idle():
            connection.close()

    def _call(
        self,
        method: str,
        serialize: Callable[[Any], bytes],
        request: Any,
        metadata: Sequence[tuple[str, str]],
        timeout: float | None,
    ) -> None:
        """Gives no response, since the exporters read none."""
        seconds = _LONGEST_CALL_SECONDS if timeout is None else min(timeout, _LONGEST_CALL_SECONDS)
        message = self._compress(serialize(request))
        headers = [
            *self._endpoint.headers_for(method),
            ("te", "trailers"),
            ("content-type", "application/grpc"),
            ("grpc-timeout", f"{max(1, int(seconds * 1000))}m"),
            ("grpc-encoding", self._encoding),
            ("user-agent", self._agent),
            *metadata,
        ]
        body = struct.pack(">?I", self._encoding != "identity", len(message)) + message
        try:
            answer = self._exchange(headers, body, time.monotonic() + seconds)
        except TimeoutError:
            raise CallFailed(grpc.StatusCode.DEADLINE_EXCEEDED, "no answer in time") from None
        except (OSError, ValueError) as error:
            raise CallFailed(grpc.StatusCode.UNAVAILABLE, str(error)) from None
        status = answer.get(":status", "")
        code = _CODES.get(answer.get("grpc-status", "")) or _BY_HTTP_STATUS.get(status, grpc.StatusCode.UNKNOWN)
        if code is not grpc.StatusCode.OK:
            raise CallFailed(code, unquote(answer.get("grpc-message", f"HTTP {status}")), answer)

    def _exchange(self, headers: list[tuple[str, str]], body: bytes, deadline: float) -> dict[str, str]:
        connection = self._take_idle() or self._connect(deadline)
        try:
            answer = connection.exchange(headers, body, deadline)
        except BaseException:
            connection.close()
            raise
        if gevent_has_patched("socket"):  # its socket works only on the thread that opened it
            connection.close()
        else:
            self._idle.append((connection, os.getpid(), time.monotonic()))
        return answer

    def _take_idle(self) -> Connection | None:
        """With no lock, since a fork could leave one held."""
        while True:
            try:
                connection, process, since = self._idle.pop()
            except IndexError:
                return None
            if process == os.getpid() and time.monotonic() - since < _IDLE_SECONDS and connection.is_usable():
                return connection
            connection.close()

    def _connect(self, deadline: float) -> Connection:
        patience = _FIRST_GREETING_SECONDS
        while (left := deadline - time.monotonic()) > 0:
            try:
                opened = self._endpoint.connect(min(patience, left))
                # Only now, since most processes under `opentelemetry-instrument` never export.
                from otel_train._internal.compat.grpc_export.connection import Connection

                return Connection(opened, time.monotonic() + min(patience, left))
            except TimeoutError:
                patience *= 2
        raise TimeoutError
