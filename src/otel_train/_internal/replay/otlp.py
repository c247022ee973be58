"""Sends a batch through the SDK's exporter, and raises with the cause if the endpoint does not accept it whole.

The exporter encodes the batch, and sees to the headers, TLS and compression. But it does not read the answer, so it
takes a partial rejection, a redirect or a sign-in page for a yes. It also only logs why it failed, and never waits
longer than its timeout to try again. So the answer is judged here, before the exporter sees it.
"""

from __future__ import annotations

import contextlib
import email.utils
import functools
import logging
import os
import time
from importlib import metadata
from pathlib import Path
from typing import Any

import grpc
import requests
from google.protobuf.message import DecodeError
from google.rpc import error_details_pb2, status_pb2
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from opentelemetry.sdk.metrics.export import MetricsData

from otel_train._internal.schema.settings import SIGNALS, exports_otlp, otlp_variable
from otel_train._internal.util.posting import RETRYABLE
from otel_train._internal.util.redaction import redacted

GRPC, HTTP = "grpc", "http/protobuf"
_EXPORTERS = {GRPC: "otlp_proto_grpc", HTTP: "otlp_proto_http"}
_COMPRESSIONS = {"none": "NoCompression", "gzip": "Gzip", "deflate": "Deflate"}
_UNREACHED = "unreached"
_CODES = grpc.StatusCode
# As the OTLP specification lists them. RESOURCE_EXHAUSTED counts only if the server says when to try again.
_RETRYABLE = {*RETRYABLE, _UNREACHED, _CODES.CANCELLED, _CODES.DEADLINE_EXCEEDED, _CODES.ABORTED}
_RETRYABLE |= {_CODES.OUT_OF_RANGE, _CODES.UNAVAILABLE, _CODES.DATA_LOSS}
_DENIED = {401, 403, _CODES.UNAUTHENTICATED, _CODES.PERMISSION_DENIED}
_UNKNOWN_THERE = {404, _CODES.UNIMPLEMENTED}
_MALFORMED = "the endpoint, the headers or the timeout in OTEL_EXPORTER_OTLP_* is malformed"
_TIMEOUT_SECONDS = 10.0

logging.getLogger("opentelemetry").addHandler(logging.NullHandler())  # its warnings quote a malformed secret header


class NotAccepted(BaseException):
    """Not an `Exception`, which the exporter would catch on its way out."""

    def __init__(self, cause: str, status: object = None, retry_after: float | None = None) -> None:
        super().__init__(" ".join(redacted(cause).split())[:300])
        self.is_retryable = status in _RETRYABLE or (status == _CODES.RESOURCE_EXHAUSTED and retry_after is not None)
        self.retry_after, self.denied, self.unknown_there = retry_after, status in _DENIED, status in _UNKNOWN_THERE


class Endpoint:
    """Where one signal (traces, metrics or logs) is sent, according to the `OTEL_EXPORTER_OTLP_*` variables."""

    def __init__(self, signal: str, protocol: str | None = None, timeout: float | None = None) -> None:
        self.signal, self._timeout = signal, timeout
        self._setting = functools.partial(otlp_variable, os.environ, signal)
        self.protocol = protocol or self._setting("PROTOCOL").lower() or GRPC
        self._address = self._setting("ENDPOINT")
        if self.protocol == HTTP and not os.environ.get(f"OTEL_EXPORTER_OTLP_{signal}_ENDPOINT"):
            self._address = f"{self._address.rstrip('/')}/v1/{signal.lower()}"
        self.shown = redacted(self._address) if "://" in self._address else self._address.rpartition("@")[2]

    def send(self, batch: Any) -> None:
        try:
            result = self._exporter.export(batch)
        except OSError as error:  # a certificate can't be read
            raise NotAccepted(str(error)) from None
        except ValueError:  # its own text is not shown, since it may quote a secret header
            raise NotAccepted(_MALFORMED) from None
        if result.name != "SUCCESS":
            raise NotAccepted("the SDK's exporter could not encode or send the batch")

    def probe(self) -> None:
        """An empty request is valid OTLP, and stores nothing."""
        self.send(MetricsData([]) if self.signal == "METRICS" else [])

    @functools.cached_property
    def _exporter(self) -> Any:
        if self.protocol not in _EXPORTERS:
            raise NotAccepted(f"OTEL_EXPORTER_OTLP_PROTOCOL is {self.protocol!r}; expected {GRPC} or {HTTP}")
        if (compression := self._setting("COMPRESSION").lower() or "none") not in _COMPRESSIONS:
            raise NotAccepted(f"OTEL_EXPORTER_OTLP_COMPRESSION is {compression!r}; expected gzip, deflate or none")
        if self.protocol == HTTP and not self._address.lower().startswith(("http://", "https://")):
            raise NotAccepted("over HTTP, the endpoint must begin with http:// or https://")
        group, name = f"opentelemetry_{self.signal.lower()}_exporter", _EXPORTERS[self.protocol]
        kind = next(iter(metadata.entry_points(group=group, name=name))).load()
        timeout = self._timeout or float(self._setting("TIMEOUT") or _TIMEOUT_SECONDS)
        given = {"endpoint": self._address, "timeout": timeout}
        if self.protocol == HTTP:
            return kind(**given, session=_JudgingSession())
        # Left to itself, this exporter refuses two of the compressions, and goes on without a file that it can't read.
        files = [self._setting(name) for name in ("CERTIFICATE", "CLIENT_KEY", "CLIENT_CERTIFICATE")]
        if any(files):
            given["credentials"] = grpc.ssl_channel_credentials(*(Path(f).read_bytes() if f else None for f in files))
        exporter = kind(**given, compression=grpc.Compression[_COMPRESSIONS[compression]])
        exporter._client.Export = functools.partial(_judged_call, exporter._client.Export)  # there is no public way
        return exporter


class _JudgingSession(requests.Session):
    def request(self, *args: Any, **options: Any) -> requests.Response:
        options["allow_redirects"] = False  # that would drop the body, and send the credentials to another address
        options.setdefault("verify", self.verify)  # or REQUESTS_CA_BUNDLE would outrank the OTLP variable
        try:
            answer = super().request(*args, **options)
        except ValueError:
            raise NotAccepted(_MALFORMED) from None
        except OSError as error:
            cause: BaseException = error
            while isinstance(cause.__context__, Exception):
                cause = cause.__context__
            is_unreached = isinstance(cause, ConnectionError | TimeoutError)
            raise NotAccepted(str(cause), _UNREACHED if is_unreached else None) from None
        status, kind = answer.status_code, answer.headers.get("content-type", "").lower()
        if status >= 300:
            raise NotAccepted(f"HTTP {status} {answer.reason}", status, _retry_after(answer))
        if answer.content and kind.startswith("text/html"):
            raise NotAccepted("it answers with a web page, not OTLP")
        if not kind.startswith("application/json") or b"rejected" in answer.content:
            _check_is_whole(answer.content)
        return answer


def _judged_call(export: Any, **request: Any) -> None:
    try:
        _check_is_whole(export(**request).SerializeToString())
    except grpc.RpcError as error:
        raise NotAccepted(f"{error.code().name}: {error.details()}", error.code(), _retry_delay(error)) from None


def _check_is_whole(answer: bytes) -> None:
    """The three signals' answers differ only in the names of their fields, which are not sent."""
    try:
        partly = ExportTraceServiceResponse.FromString(answer).partial_success
    except DecodeError:
        raise NotAccepted("its answer is not OTLP") from None
    if rejected := partly.rejected_spans:
        raise NotAccepted(f"it rejected {rejected:,} of a batch: {partly.error_message or 'it gave no reason'}")


def _retry_after(answer: requests.Response) -> float | None:
    """The header has seconds or a date."""
    if (typed := answer.headers.get("retry-after", "").strip()).isdecimal():
        return float(typed)
    with contextlib.suppress(ValueError):
        return max(0.0, email.utils.parsedate_to_datetime(typed).timestamp() - time.time())
    return None


def _retry_delay(error: Any) -> float | None:
    details, info = dict(error.trailing_metadata() or ()).get("grpc-status-details-bin"), error_details_pb2.RetryInfo()
    with contextlib.suppress(DecodeError):
        if any(each.Unpack(info) for each in status_pb2.Status.FromString(details or b"").details):
            return float(info.retry_delay.ToTimedelta().total_seconds())
    return None


def endpoints(timeout: float | None = None) -> dict[str, Endpoint]:
    """By signal, for those that have an endpoint and are not switched off."""
    return {
        signal: Endpoint(signal, timeout=timeout)
        for signal in SIGNALS
        if otlp_variable(os.environ, signal, "ENDPOINT") and exports_otlp(os.environ, signal)
    }
