"""Sends an OTLP request, and raises if it is not accepted. The SDK's exporters only log a failure, or ignore it."""

from __future__ import annotations

import contextlib
import email.utils
import gzip
import http.client
import ssl
import time
import urllib.error
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import grpc
from google.protobuf.message import DecodeError
from google.rpc import error_details_pb2, status_pb2
from opentelemetry.proto.collector.logs.v1 import logs_service_pb2 as logs
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2 as metrics
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as traces

from otel_train._internal.schema.settings import exports_otlp, otlp_variable
from otel_train._internal.util.posting import RETRYABLE, post
from otel_train._internal.util.redaction import redacted

GRPC, HTTP = "grpc", "http/protobuf"
SERVICES: dict[str, tuple[Any, Any]] = {  # by signal: its service and its answer
    "TRACES": (traces.DESCRIPTOR.services_by_name["TraceService"], traces.ExportTraceServiceResponse),
    "METRICS": (metrics.DESCRIPTOR.services_by_name["MetricsService"], metrics.ExportMetricsServiceResponse),
    "LOGS": (logs.DESCRIPTOR.services_by_name["LogsService"], logs.ExportLogsServiceResponse),
}
_PROTOBUF = "application/x-protobuf"
_UNREACHED = "unreached"
_CODES = grpc.StatusCode
# As the OTLP specification lists them. RESOURCE_EXHAUSTED counts only if the server says when to try again.
_RETRYABLE = {*RETRYABLE, _UNREACHED, _CODES.CANCELLED, _CODES.DEADLINE_EXCEEDED, _CODES.ABORTED}
_RETRYABLE |= {_CODES.OUT_OF_RANGE, _CODES.UNAVAILABLE, _CODES.DATA_LOSS}
_COMPRESSIONS: dict[str, tuple[Callable[[bytes], bytes], Any]] = {
    "gzip": (gzip.compress, grpc.Compression.Gzip),
    "deflate": (zlib.compress, grpc.Compression.Deflate),
}
_DENIED = {401, 403, grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED}
_UNKNOWN_THERE = {404, grpc.StatusCode.UNIMPLEMENTED}
_TIMEOUT_SECONDS = 10.0


class NotAccepted(Exception):
    def __init__(self, cause: str, status: object = None, retry_after: float | None = None) -> None:
        super().__init__(" ".join(redacted(cause).split())[:300])
        self.is_retryable = status in _RETRYABLE or (status == _CODES.RESOURCE_EXHAUSTED and retry_after is not None)
        self.retry_after, self.denied, self.unknown_there = retry_after, status in _DENIED, status in _UNKNOWN_THERE


class Endpoint:
    """Where one signal (traces, metrics or logs) is sent, according to the `OTEL_EXPORTER_OTLP_*` variables."""

    def __init__(self, environ: Mapping[str, str], signal: str, protocol: str | None = None) -> None:
        self.signal, self._environ = signal, environ
        self.protocol = protocol or self._setting("PROTOCOL").lower() or GRPC
        self._address = self._setting("ENDPOINT")
        if self.protocol == HTTP and not environ.get(f"OTEL_EXPORTER_OTLP_{signal}_ENDPOINT"):
            self._address = f"{self._address.rstrip('/')}/v1/{signal.lower()}"
        self.shown = redacted(self._address) if "://" in self._address else self._address.rpartition("@")[2]
        self._channel: Any = None
        self._compression = self._setting("COMPRESSION").lower() or "none"

    def send(self, request: bytes, timeout: float | None = None) -> None:
        if self.protocol not in (GRPC, HTTP):
            raise NotAccepted(f"OTEL_EXPORTER_OTLP_PROTOCOL is {self.protocol!r}; expected {GRPC} or {HTTP}")
        if self._compression not in ("none", *_COMPRESSIONS):
            raise NotAccepted(
                f"OTEL_EXPORTER_OTLP_COMPRESSION is {self._compression!r}; expected gzip, deflate or none"
            )
        try:
            timeout = timeout or float(self._setting("TIMEOUT") or _TIMEOUT_SECONDS)
            answer = (self._by_grpc if self.protocol == GRPC else self._by_http)(request, timeout)
            partly = SERVICES[self.signal][1].FromString(answer).partial_success
        except DecodeError:
            raise NotAccepted("its answer is not OTLP") from None
        except (OSError, http.client.HTTPException) as error:
            cause = getattr(error, "reason", None) or error
            status = _UNREACHED if isinstance(cause, ConnectionError | TimeoutError) else None
            raise NotAccepted(str(cause), status) from None
        except ValueError:  # its own text is not shown, since it may quote a secret header
            raise NotAccepted("the endpoint, the headers or the timeout in OTEL_EXPORTER_OTLP_* is malformed") from None
        if rejected := sum(value for field, value in partly.ListFields() if field.name.startswith("rejected")):
            raise NotAccepted(f"it rejected {rejected:,} of a batch: {partly.error_message or 'it gave no reason'}")

    def _setting(self, name: str) -> str:
        return otlp_variable(self._environ, self.signal, name)

    def _headers(self) -> dict[str, str]:
        pairs = (each.partition("=") for each in self._setting("HEADERS").split(",") if "=" in each)
        return {unquote(name).strip().lower(): unquote(value).strip() for name, _, value in pairs}

    def _by_grpc(self, request: bytes, timeout: float) -> bytes:
        if self._channel is None:
            url = urlsplit(self._address)
            target = url.netloc if "://" in self._address else self._address
            insecure = self._setting("INSECURE").lower()
            if url.scheme != "https" and (insecure == "true" if insecure else url.scheme == "http"):
                self._channel = grpc.insecure_channel(target)
            else:
                files = map(self._setting, ("CERTIFICATE", "CLIENT_KEY", "CLIENT_CERTIFICATE"))
                keys = [Path(file).read_bytes() if file else None for file in files]
                self._channel = grpc.secure_channel(target, grpc.ssl_channel_credentials(*keys))
        export = self._channel.unary_unary(f"/{SERVICES[self.signal][0].full_name}/Export")
        compression = _COMPRESSIONS.get(self._compression, (None, None))[1]
        try:
            return bytes(export(request, timeout, tuple(self._headers().items()), compression=compression))
        except grpc.RpcError as error:
            raise NotAccepted(f"{error.code().name}: {error.details()}", error.code(), _retry_delay(error)) from None

    def _by_http(self, request: bytes, timeout: float) -> bytes:
        if not self._address.lower().startswith(("http://", "https://")):
            raise NotAccepted("over HTTP, the endpoint must begin with http:// or https://")
        if self._channel is None:
            self._channel = ssl.create_default_context(cafile=self._setting("CERTIFICATE") or None)
            if certificate := self._setting("CLIENT_CERTIFICATE"):
                self._channel.load_cert_chain(certificate, self._setting("CLIENT_KEY") or None)
        headers = {**self._headers(), "content-type": _PROTOBUF}
        if self._compression in _COMPRESSIONS:
            request, headers["content-encoding"] = _COMPRESSIONS[self._compression][0](request), self._compression
        try:
            answer, kind = post(self._address, request, headers, timeout, self._channel)
        except urllib.error.HTTPError as error:
            raise NotAccepted(f"HTTP {error.code} {error.reason}", error.code, _retry_after(error.headers)) from None
        if answer and kind == "text/html":
            raise NotAccepted("it answers with a web page, not OTLP")
        return b"" if kind == "application/json" and b"rejected" not in answer else bytes(answer)


def _retry_after(headers: Any) -> float | None:
    """The header has seconds or a date."""
    if (typed := headers.get("retry-after", "").strip()).isdecimal():
        return float(typed)
    with contextlib.suppress(ValueError):
        return max(0.0, email.utils.parsedate_to_datetime(typed).timestamp() - time.time())
    return None


def _retry_delay(error: Any) -> float | None:
    details, info = (
        dict(error.trailing_metadata() or ()).get("grpc-status-details-bin", b""),
        error_details_pb2.RetryInfo(),
    )
    is_given = any(each.Unpack(info) for each in status_pb2.Status.FromString(details).details)
    return float(info.retry_delay.ToTimedelta().total_seconds()) if is_given else None


def endpoints(environ: Mapping[str, str]) -> dict[str, Endpoint]:
    """By signal, for those that have an endpoint and are not switched off."""
    return {
        signal: Endpoint(environ, signal)
        for signal in SERVICES
        if otlp_variable(environ, signal, "ENDPOINT") and exports_otlp(environ, signal)
    }
