"""Runs one of this folder's scripts under `opentelemetry-instrument`, on one rank or on several."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from support.launchers import LOOPBACK, NO_EXPORT
from support.scripts import Forked, WarmServer

COMMAND = Path(sys.executable).with_name("otel-train")


def warm_server() -> WarmServer:
    server = WarmServer(dict(os.environ), "torch", "torch._dynamo")
    server.socket  # noqa: B018  # started before any threads are
    return server


def staged(script: str, plan: dict[str, Any], server: WarmServer, ranks: int = 1) -> tuple[Any, dict[str, Any]]:
    """What the first rank has printed, and the report."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": str(ranks)}
    variables = {**os.environ, **LOOPBACK, **NO_EXPORT, "OTEL_TRAIN_STRICT": "1", "PLAN": json.dumps(plan)}
    own = [group | dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)) for rank in range(ranks)] if ranks > 1 else [{}]
    with tempfile.TemporaryDirectory() as folder:
        asked = {"arguments": [Path(__file__).with_name(script)], "folder": folder, "instrumented": True}
        started = [Forked(server.socket, variables=variables | each, **asked) for each in own]
        said = [each.communicate(240) for each in started]
        if any(each.returncode for each in started):
            raise RuntimeError(f"{plan} has failed: {said}")
        report = subprocess.run([COMMAND, "report", "--json"], cwd=folder, capture_output=True, check=True).stdout
    return json.loads(said[0][0]), json.loads(report)
