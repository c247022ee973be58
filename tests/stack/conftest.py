import pytest
from stack import PORTS, Stack
from support import rules
from support.frameworks import needs
from support.monitoring import Webhook, free_ports, hurried


@pytest.fixture
def webhook():
    started = Webhook()
    yield started
    started.server.shutdown()


@pytest.fixture
def replay(program, tmp_path):
    """Call it with promtool's input, and expectations of a query, a time and its samples."""
    needs("grafana_foundation_sdk")  # as for `stack`
    return lambda series, *expected, **more: rules.check(program("promtool"), tmp_path, series, expected, **more)


@pytest.fixture
def stack(tmp_path, program, webhook):
    """Not started yet. These tests don't depend on the releases of Python's libraries, so only the newest run them."""
    needs("grafana_foundation_sdk")
    program("go"), program("prometheus")
    ports = dict(zip(PORTS, free_ports(len(PORTS)), strict=True))
    with Stack(tmp_path / "stack", ports, lambda text: webhook.switched_on(hurried(text))) as made:
        made.variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": made.url("GRPC_PORT"), "OTEL_METRIC_EXPORT_INTERVAL": "1000"}
        yield made
