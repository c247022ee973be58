import pytest
import torch

from otel_train.instrumentation.torch import TorchInstrumentor


@pytest.fixture(autouse=True)
def instrumented(finish):
    torch.manual_seed(0)
    torch.compiler.reset()
    instrumentor = TorchInstrumentor()
    instrumentor.instrument()
    return instrumentor
