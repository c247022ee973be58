import pytest

from otel_train._internal.adapters.torch.flops import supervisor
from otel_train._internal.hooks.installed import installed
from otel_train.instrumentation.torch import TorchInstrumentor


@pytest.fixture
def instrument(finish, monkeypatch, tmp_path):
    """For training in this process. Whatever is switched on, by this or by a callback, is undone afterwards."""
    monkeypatch.setattr(supervisor, "FIRST_SECONDS", 1000)  # so that no result depends on the machine's speed
    monkeypatch.chdir(tmp_path)
    used = [TorchInstrumentor()]

    def switch_on(kind):
        used.append(kind())
        for instrumentor in used:
            if not instrumentor.is_instrumented_by_opentelemetry:
                instrumentor.instrument()

    yield switch_on
    for instrumentor in used:
        if instrumentor.is_instrumented_by_opentelemetry:
            instrumentor.uninstrument()
    installed.remove_all()
