import pytest
import torch

from otel_train._internal.adapters.torch.flops import supervisor
from otel_train.instrumentation.torch import TorchInstrumentor


@pytest.fixture(autouse=True)
def instrumented(finish, monkeypatch):
    monkeypatch.setattr(supervisor, "FIRST_SECONDS", 1000)  # so that no result depends on the machine's speed
    torch.manual_seed(0)
    torch.compiler.reset()
    instrumentor = TorchInstrumentor()
    instrumentor.instrument()
    return instrumentor
