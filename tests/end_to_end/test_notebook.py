import sys
import time
from pathlib import Path

import pytest
from jupyter_client import KernelManager

OFTEN_AND_STRICT = {"OTEL_METRIC_EXPORT_INTERVAL": "500", "OTEL_TRAIN_STRICT": "1"}
SET_UP = """
import torch
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.Adam(model.parameters())
def train(steps):
    for _ in range(steps):
        model(torch.ones(4, 2)).sum().backward()
        optimizer.step()
"""


@pytest.fixture
def run_cell(receiver, tmp_path, monkeypatch):
    for name, value in {**receiver.variables, "IPYTHONDIR": str(tmp_path), **OFTEN_AND_STRICT}.items():
        monkeypatch.setenv(name, value)
    manager = KernelManager()
    command = [str(Path(sys.executable).with_name("opentelemetry-instrument")), sys.executable]
    manager.kernel_spec.argv = [*command, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    manager.start_kernel(cwd=str(tmp_path))
    client = manager.client()
    client.start_channels()
    client.wait_for_ready(timeout=120)

    def run(code):
        shown = []
        client.execute_interactive(code, timeout=120, output_hook=lambda m: shown.append(m["content"].get("text", "")))
        return "".join(shown)

    yield run
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def test_in_a_kernel_a_run_ends_with_its_cell_unless_init_began_it(run_cell, receiver):
    assert "otel-train" not in run_cell(SET_UP)
    cell_began = time.time()
    assert "notebook completed" in run_cell("train(3)")
    assert "2 steps (ending at step 5)" in run_cell("train(2); 1 / 0")
    assert "otel-train" not in run_cell("import otel_train; otel_train.init(); train(1)") + run_cell("train(3)")
    assert "4 steps" in run_cell("otel_train.finish()")
    runs = receiver.telemetry.runs()
    assert [(run.value("training.steps"), run.state) for run in runs] == [
        (3, "completed"),
        (2, "failed"),
        (4, "completed"),
    ]
    assert runs[0].span("training.run").start > cell_began - 0.01


def test_a_kernel_that_sits_idle_in_an_open_run_is_not_stalled(run_cell, receiver):
    run_cell(SET_UP + "import otel_train; otel_train.init(stall_timeout=1); train(3)")
    receiver.wait_for(lambda seen: (seen.value("training.run.idle_time") or 0) > 2.5)
    assert "4 steps" in run_cell("train(1); otel_train.finish()")
    assert (receiver.telemetry.named("stall"), receiver.telemetry.value("training.stalls")) == ([], 0)
