"""Our own gRPC channel, under the SDK's exporters and against gRPC's real server."""

import contextlib
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

SCRIPT = """
    import json, logging, sys, psutil, threading, otel_train
    logging.basicConfig(level=logging.DEBUG, filename="log")
    for _ in otel_train.step_iterator(range(int(sys.argv[1]) if sys.argv[1:] else 3)):
        pass
    otel_train.finish()
    print(json.dumps([name for name in ("grpc._channel", "grpc._server") if name in sys.modules]))
"""
PATIENT = {"OTEL_TRAIN_EXIT_TIMEOUT": "60"}


def arrived(receiver, steps=3):
    seen = receiver.telemetry
    return (len(seen.spans("training.step")), len(seen.named("run.end")), seen.state) == (steps, 1, "completed")


@pytest.fixture
def serve(receiver):
    """Another door to the receiver. Gives its port, and each call's metadata."""
    servers = []

    def start(address="127.0.0.1:0", credentials=None, **options):
        calls = []

        class Handler(grpc.GenericRpcHandler):
            def service(self, details):
                calls.append(dict(details.invocation_metadata))
                return grpc.unary_unary_rpc_method_handler(lambda body, _: receiver.take(details.method, body) or b"")

        servers.append(server := grpc.server(ThreadPoolExecutor(3), [Handler()], **options))
        port = server.add_secure_port(address, credentials) if credentials else server.add_insecure_port(address)
        server.start()
        return port, calls

    yield start
    for server in servers:
        server.stop(0).wait()


@contextlib.contextmanager
def relay(port, first):
    """A port whose connections `first` looks at, and that passes those on for which it gives True."""

    def pump(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(2**16):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    def accept():
        with contextlib.suppress(OSError), contextlib.ExitStack() as held:
            while near := held.enter_context(listener.accept()[0]):
                if first(near):
                    far = held.enter_context(socket.create_connection(("127.0.0.1", port)))
                    for ends in (near, far), (far, near):
                        threading.Thread(target=pump, args=ends, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield listener.getsockname()[1]
        listener.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize("instrumented", [True, False])
def test_headers_and_compression_arrive_with_no_native_channel_and_no_secret_in_the_log(
    run_script, receiver, serve, tmp_path, instrumented
):
    port, calls = serve()
    variables = {"ENDPOINT": f"http://localhost:{port}", "HEADERS": "Api-Key=Madeup1", "COMPRESSION": "gzip"}
    variables = {f"OTEL_EXPORTER_OTLP_{name}": value for name, value in variables.items()}
    assert run_script(SCRIPT, instrumented=instrumented, **variables, **PATIENT).said == []
    assert arrived(receiver)
    assert {each["api-key"] for each in calls} == {"Madeup1"}
    assert "Madeup1" not in "".join(path.read_text() for path in tmp_path.glob("log"))


def test_requests_larger_than_the_servers_window_arrive_whole(run_script, receiver, serve):
    port, _ = serve(options=[("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)])
    variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}", "OTEL_TRAIN_STEP_SPANS": "all"}
    run_script(SCRIPT, "2000", **variables, **PATIENT)
    assert arrived(receiver, 2000)


def test_a_unix_socket(run_script, receiver, serve, tmp_path_factory):
    address = f"unix://{tmp_path_factory.mktemp('s')}/s"
    serve(address)
    run_script(SCRIPT, OTEL_EXPORTER_OTLP_ENDPOINT=address, OTEL_EXPORTER_OTLP_INSECURE="true", **PATIENT)
    assert arrived(receiver)


def test_tls_needs_a_certificate_that_is_trusted_and_can_show_its_own(run_script, receiver, serve, program, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    names = "-subj", "/CN=localhost", "-addext", "subjectAltName=DNS:localhost"
    make = [program("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes", *names]
    subprocess.run([*make, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    pair = key.read_bytes(), certificate.read_bytes()
    port, _ = serve(credentials=grpc.ssl_server_credentials([pair], pair[1], require_client_auth=True))
    variables = {"ENDPOINT": f"https://localhost:{port}", "CLIENT_KEY": key, "CLIENT_CERTIFICATE": certificate}
    variables = {f"OTEL_EXPORTER_OTLP_{name}": str(value) for name, value in variables.items()}
    quiet = SCRIPT.replace("DEBUG", "INFO")
    assert ("export is failing" in run_script(quiet, **variables).stderr, receiver.requests) == (True, 0)
    assert run_script(quiet, OTEL_EXPORTER_OTLP_CERTIFICATE=str(certificate), **variables, **PATIENT).said == []
    assert arrived(receiver)


def test_a_proxy_is_used_unless_the_host_is_exempt(run_script, receiver, serve):
    (port, _), asked = serve(), []

    def connect(near):
        request = b""
        while not request.endswith(b"\r\n\r\n"):
            request += near.recv(1)
        asked.append(request.split()[:2])
        near.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        return True

    with relay(port, connect) as proxy:
        variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}", **PATIENT}
        run_script(SCRIPT, grpc_proxy=f"http://127.0.0.1:{proxy}", no_grpc_proxy="", **variables)
        assert (arrived(receiver), asked[0]) == (True, [b"CONNECT", b"127.0.0.1:%d" % port])
        asked.clear()
        run_script(SCRIPT, grpc_proxy=f"http://127.0.0.1:{proxy}", no_grpc_proxy="a.org, 127.0.0.0/8", **variables)
        assert (len(receiver.telemetry.runs()), asked) == (2, [])


def test_a_collector_that_stalls_as_we_connect_does_not_cost_the_final_state(run_script, receiver, serve):
    stalls = [False] * 3  # one for each signal
    with relay(serve()[0], lambda _: stalls.pop() if stalls else True) as port:
        run_script(SCRIPT, OTEL_EXPORTER_OTLP_ENDPOINT=f"http://127.0.0.1:{port}")
    assert (stalls, arrived(receiver)) == ([], True)


def test_connections_that_the_server_keeps_ending_lose_no_total(start_script, receiver, serve):
    port, calls = serve(options=[("grpc.max_connection_age_ms", 100)])
    script = "import otel_train\notel_train.traced_step(int)()\ninput()"
    variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}", "OTEL_METRIC_EXPORT_INTERVAL": "150"}
    running = start_script(script, **variables, **PATIENT)
    receiver.wait_for(lambda _: len(calls) > 10)
    running.say(), running.outcome()
    assert (receiver.telemetry.value("training.steps"), receiver.telemetry.state) == (1, "completed")
