"""How long exit takes after a short training when the collector is down. Exits with 1 above the limit."""

import socket
import sys
import time

import sink

LIMIT_SECONDS = 3.0
SCRIPT = "import otel_train, time\nfor _ in otel_train.step_iterator(range(9)): time.sleep(0.1)\nprint(flush=True)"


def exit_seconds(url: str, protocol: str) -> float:
    process = sink.launch(url, ["-c", SCRIPT], OTEL_EXPORTER_OTLP_PROTOCOL=protocol)
    process.stdout.readline()
    began = time.perf_counter()
    process.communicate()
    return time.perf_counter() - began


def main() -> int:
    worst = 0.0
    for protocol in ("grpc", "http/protobuf"):
        for collector in ("refusing", "hung"):
            with socket.socket() as port:
                port.bind(("127.0.0.1", 0))
                if collector == "hung":
                    port.listen()
                seconds = exit_seconds(f"http://127.0.0.1:{port.getsockname()[1]}", protocol)
            worst = max(worst, seconds)
            print(f"  {protocol:<14} {collector:<9} {seconds:.2f} s", flush=True)
    return int(worst > LIMIT_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
