"""Runs the Collector, Prometheus, Alertmanager and Jaeger on loopback with no Docker, as they are configured."""

import argparse
import contextlib
import fcntl
import hashlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

DEPLOY = Path(__file__).resolve().parents[1]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "otel-train"
PORTS = {
    "GRPC_PORT": 4317,
    "HTTP_PORT": 4318,
    "SCRAPE_PORT": 8889,
    "OWN_METRICS_PORT": 8888,
    "PROMETHEUS_PORT": 9090,
    "ALERTMANAGER_PORT": 9093,
    "JAEGER_PORT": 16686,
    "JAEGER_GRPC_PORT": 16685,
    "JAEGER_OTLP_PORT": 14318,
}
_USUAL = "jaeger", "collector", "alertmanager", "prometheus"
_READY_AT = {
    "jaeger": "JAEGER_PORT",
    "agent": "HTTP_PORT",
    "collector": "HTTP_PORT",
    "alertmanager": "ALERTMANAGER_PORT",
    "prometheus": "PROMETHEUS_PORT",
}
_GO_PACKAGES = {"collector": ".", "jaeger": "github.com/jaegertracing/jaeger/cmd/jaeger", "check-dashboards": "."}
_STORAGE = "--storage.tsdb.path=prometheus", "--storage.tsdb.retention.time=400d", "--storage.tsdb.retention.size=50GB"
_START_SECONDS = 120


class StackError(Exception):
    pass


def installed(*names: str) -> str:
    if path := next(filter(None, map(shutil.which, names)), None):
        return path
    raise StackError(
        f"{names[-1]} is not installed; on Debian: apt-get install prometheus prometheus-alertmanager golang"
    )


def built(name: str) -> str:
    """A Go program of this folder, built once for each state of its sources."""
    module = DEPLOY / "local" / name
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in sorted(module.iterdir()))).hexdigest()[:12]
    program = CACHE / "bin" / f"{name}-{digest}"
    program.parent.mkdir(parents=True, exist_ok=True)
    with open(CACHE / "bin" / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not program.exists():
            print(f"building {name}, which takes some minutes, once", file=sys.stderr)
            command = [installed("go"), "build", "-buildvcs=false", "-o", program, _GO_PACKAGES[name]]
            if subprocess.run(command, cwd=module).returncode:
                raise StackError(f"{name} could not be built")
    return str(program)


class Stack(contextlib.AbstractContextManager):
    def __init__(self, folder: Path, ports: Mapping[str, int] = PORTS, edit: Callable[[str], str] = str) -> None:
        """Data and logs go into `folder`. `edit` changes the text of Prometheus's and Alertmanager's files."""
        self.folder, self.ports = folder.resolve(), ports
        self.backend = os.environ.get("OTLP_BACKEND") or self.url("JAEGER_OTLP_PORT")
        self.processes: dict[str, subprocess.Popen] = {}
        self.folder.mkdir(parents=True, exist_ok=True)
        hosts = {
            "collector:8889": "SCRAPE_PORT",
            "collector:8888": "OWN_METRICS_PORT",
            "alertmanager:9093": "ALERTMANAGER_PORT",
        }
        for file in (DEPLOY / "prometheus").glob("*.yml"):
            text = file.read_text(encoding="utf-8")
            for host, port in hosts.items():
                text = text.replace(host, self.address(port))
            (self.folder / file.name).write_text(edit(text), encoding="utf-8")

    def address(self, port: str) -> str:
        return f"127.0.0.1:{self.ports[port]}"

    def url(self, port: str) -> str:
        return f"http://{self.address(port)}"

    def start(self, *names: str) -> None:
        for name in names or _USUAL:
            if self._answers(name):
                raise StackError(f"{self.address(_READY_AT[name])} is in use, and {name} needs it")
            variables = {key: str(port) for key, port in self.ports.items()}
            variables.update(
                OTLP_BACKEND=self.backend, QUEUE_FOLDER=str(self.folder / "queue"), OTEL_TRACES_SAMPLER="always_off"
            )
            command, log = self._command(name), self.folder / f"{name}.log"
            with log.open("a") as output:
                process = subprocess.Popen(command, cwd=self.folder, env=variables, stdout=output, stderr=output)
            self.processes[name], deadline = process, time.monotonic() + _START_SECONDS
            while not self._answers(name):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise StackError(f"{name} did not start: {log.read_text()[-1500:]}")
                time.sleep(0.05)

    def stop(self, *names: str, by: signal.Signals = signal.SIGTERM) -> None:
        for name in names or reversed(list(self.processes)):
            process = self.processes.pop(name)
            process.send_signal(by)
            try:
                process.wait(20)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _answers(self, name: str) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.ports[_READY_AT[name]])) == 0

    def _command(self, name: str) -> list[str]:
        listening = f"--web.listen-address={self.address(_READY_AT[name])}"
        if name == "prometheus":
            return [installed(name), "--config.file=prometheus.yml", *_STORAGE, listening]
        if name == "alertmanager":
            alone = ["--config.file=alertmanager.yml", "--storage.path=alertmanager", "--cluster.listen-address="]
            return [installed(name, "prometheus-alertmanager"), *alone, listening]
        if name == "agent":
            return [built("collector"), f"--config={DEPLOY / 'collector' / 'agent.yaml'}"]
        return [built(name), f"--config={DEPLOY / name / 'config.yaml'}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=CACHE / "stack", help="for data and logs")
    parser.add_argument("--build-only", action="store_true", help="build the Go programs, and start nothing")
    options = parser.parse_args()
    if options.build_only:
        print(*map(built, _GO_PACKAGES), sep="\n")
        return
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), Stack(options.folder) as stack:
        stack.start()
        for title, port in (
            ("OTLP", "GRPC_PORT"),
            *((name.title(), _READY_AT[name]) for name in ("prometheus", "alertmanager", "jaeger")),
        ):
            print(f"{title:<14}{stack.url(port)}")
        print(f"Data and logs are in {stack.folder}. Ctrl-C stops it all.", flush=True)
        while not (ended := [name for name, process in stack.processes.items() if process.poll() is not None]):
            time.sleep(1)
        raise StackError(f"{ended[0]} has ended; see {stack.folder / ended[0]}.log")


if __name__ == "__main__":
    try:
        main()
    except StackError as error:
        sys.exit(str(error))
