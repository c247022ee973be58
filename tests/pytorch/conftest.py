import pytest
import torch
from support.reports import report_in

from otel_train.instrumentation.torch import TorchInstrumentor


@pytest.fixture(autouse=True)
def instrumented(finish):
    torch.manual_seed(0)
    torch.compiler.reset()
    instrumentor = TorchInstrumentor()
    instrumentor.instrument()
    return instrumentor


@pytest.fixture
def report(finish, monkeypatch, tmp_path):
    """Call it to end the run, and get its report."""
    monkeypatch.setenv("OTEL_TRAIN_DIR", str(tmp_path / "records"))

    def end():
        finish()
        return report_in()

    return end
