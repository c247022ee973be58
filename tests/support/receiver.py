"""A real OTLP receiver on loopback, over gRPC and HTTP, and a plain view of what reached it."""

import contextlib
import gzip
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


def plain(attributes):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in attributes}


@dataclass
class Span:
    name: str
    id: str
    parent: str
    trace: str
    start: float
    end: float
    failed: bool
    links: list
    attributes: dict

    @property
    def seconds(self):
        return self.end - self.start

    def __getitem__(self, name):
        return self.attributes[name]


@dataclass
class Point:
    name: str
    unit: str
    kind: str
    value: object
    export: int
    attributes: dict
    time: float = 0.0
    start: float = 0.0


@dataclass
class Event:
    name: str
    severity: str
    body: str
    attributes: dict

    def __getitem__(self, name):
        return self.attributes[name]


class Telemetry:
    def __init__(self, spans, points, events):
        self.all_spans, self.all_points, self.events = spans, points, events

    def where(self, attribute, value):
        """Only the data with this attribute, and the spans that are not ours."""
        return Telemetry(
            *(
                [each for each in group if each.attributes.get(attribute, value) == value]
                for group in (self.all_spans, self.all_points, self.events)
            )
        )

    def newest(self):
        """Only the latest run."""
        return self.runs()[-1] if self.runs() else self

    def runs(self):
        return [self.where("training.run.id", run["training.run.id"]) for run in self.spans("training.run")]

    def spans(self, name):
        return sorted((span for span in self.all_spans if span.name == name), key=lambda span: span.start)

    def span(self, name):
        (only,) = self.spans(name)
        return only

    def named(self, event):
        return [each for each in self.events if each.name == f"training.{event}"]

    def step_values(self, attribute):
        return [span.attributes.get(attribute) for span in self.spans("training.step")]

    def points(self, name):
        """The metric's points in the last export."""
        last = max((point.export for point in self.all_points), default=0)
        return [point for point in self.all_points if point.name == name and point.export == last]

    def value(self, name):
        points = self.points(name)
        assert len(points) <= 1
        return points[0].value if points else None

    def by(self, name, *attributes):
        keys = [tuple(point.attributes[each] for each in attributes) for point in self.points(name)]
        return {key if key[1:] else key[0]: point.value for key, point in zip(keys, self.points(name), strict=True)}

    @property
    def phases(self):
        return self.by("training.phase.time", "training.phase.name")

    @property
    def scalars(self):
        return self.by("training.scalar", "training.scalar.name")

    @property
    def info(self):
        (point,) = self.points("training.run.info")
        return point.attributes

    @property
    def state(self):
        states = self.by("training.run.status", "training.run.state")
        assert sorted(states.values()) == [0, 0, 0, 1]
        return max(states, key=states.get)


class Receiver:
    def __init__(self, protocol):
        self.protocol = protocol
        self.requests = self.refused = 0
        self.http_version = "HTTP/1.0"  # 1.1 keeps connections open, even once it is down
        self.telemetry = Telemetry([], [], [])
        self._lock = threading.Lock()
        self._condition = "down"
        self._answering = threading.Event()
        # Bound and never listening: it keeps the port ours, and refuses connections, while the server is down.
        self._reservation = socket.socket()
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        self._reservation.bind(("127.0.0.1", 0))
        self._address = self._reservation.getsockname()
        self.become("up")
        self.variables = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{self._address[1]}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
        }

    def become(self, condition):
        """One of up, down, hung, slow and unavailable, which is a 503."""
        before, self._condition = self._condition, condition
        (self._answering.clear if condition == "hung" else self._answering.set)()
        if before == "down" != condition:
            self._stop_serving = self._serve_grpc() if self.protocol == "grpc" else self._serve_http()
        elif before != "down" == condition:
            self._stop_serving()

    def stop(self):
        self.become("down")
        self._reservation.close()

    def wait_for(self, found, seconds=90):
        """The first true result of that function of the telemetry."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            with self._lock:
                if result := found(self.telemetry):
                    return result
            time.sleep(0.02)
        raise AssertionError("it never reached the receiver")

    def _serve_grpc(self):
        def export(method, body, context):
            if not self._accept(method, body):
                context.abort(grpc.StatusCode.UNAVAILABLE, "unavailable")
            return b""

        class Handler(grpc.GenericRpcHandler):
            def service(self, details):
                return grpc.unary_unary_rpc_method_handler(lambda body, context: export(details.method, body, context))

        server = grpc.server(ThreadPoolExecutor(12), handlers=[Handler()])
        server.add_insecure_port("{}:{}".format(*self._address))
        server.start()
        return lambda: server.stop(0).wait()

    def _serve_http(self):
        receiver, accept = self, self._accept

        class Handler(BaseHTTPRequestHandler):
            protocol_version = property(lambda _: receiver.http_version)

            def do_POST(self):
                body = self.rfile.read(length := int(self.headers["Content-Length"]))
                with contextlib.suppress(ConnectionError):  # the sender has been killed
                    unpack = gzip.decompress if self.headers["Content-Encoding"] == "gzip" else bytes
                    self.send_response(200 if len(body) == length and accept(self.path, unpack(body)) else 503)
                    self.send_header("Content-Length", "0")
                    self.end_headers()

            def log_message(self, *_):
                pass

        server = ThreadingHTTPServer(self._address, Handler, bind_and_activate=False)
        server.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        server.request_queue_size = 64
        server.server_bind()
        server.server_activate()
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        return lambda: (server.shutdown(), server.server_close())

    def _accept(self, route, body):
        self._answering.wait()
        if self._condition == "slow":
            time.sleep(0.4)
        if self._condition == "unavailable":
            self.refused += 1
            return False
        self.take(route, body)
        return True

    def take(self, route, body):
        with self._lock:
            self.requests += 1
            if "trace" in route:
                self._take_spans(ExportTraceServiceRequest.FromString(body))
            elif "metrics" in route:
                self._take_metrics(ExportMetricsServiceRequest.FromString(body))
            else:
                self._take_events(ExportLogsServiceRequest.FromString(body))

    def _take_spans(self, request):
        for span in (s for resource in request.resource_spans for scope in resource.scope_spans for s in scope.spans):
            ids = span.span_id.hex(), span.parent_span_id.hex(), span.trace_id.hex()
            times = span.start_time_unix_nano / 1e9, span.end_time_unix_nano / 1e9
            links = [link.span_id.hex() for link in span.links]
            failed = span.status.code == span.status.STATUS_CODE_ERROR
            self.telemetry.all_spans.append(Span(span.name, *ids, *times, failed, links, plain(span.attributes)))

    def _take_metrics(self, request):
        scopes = [scope for resource in request.resource_metrics for scope in resource.scope_metrics]
        for metric in (metric for scope in scopes for metric in scope.metrics):
            kind = metric.WhichOneof("data")
            data = getattr(metric, kind)
            if kind == "sum":
                kind = "counter" if data.is_monotonic else "updowncounter"
            for point in data.data_points:
                value = point if kind == "histogram" else getattr(point, point.WhichOneof("value"))
                times = point.time_unix_nano / 1e9, point.start_time_unix_nano / 1e9
                self.telemetry.all_points.append(
                    Point(metric.name, metric.unit, kind, value, self.requests, plain(point.attributes), *times)
                )

    def _take_events(self, request):
        scopes = [scope for resource in request.resource_logs for scope in resource.scope_logs]
        for record in (record for scope in scopes for record in scope.log_records):
            self.telemetry.events.append(
                Event(record.event_name, record.severity_text, record.body.string_value, plain(record.attributes))
            )
