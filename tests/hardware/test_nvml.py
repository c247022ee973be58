"""The real `pynvml` binding, against a stand-in for the driver's library."""

from types import SimpleNamespace

import pytest

from otel_train._internal.hardware.nvml import _is_in_nvmls_order, visible

UUIDS = ["GPU-00ab", "GPU-10ab", "GPU-20ab", "GPU-30ab"]


# Steps until the third GPU has been polled twice.
POLLED = """
    import time, otel_train
    from otel_train._internal.hardware import gpus
    from otel_train._internal.runtime import runs
    gpus.POLL_SECONDS, gpus.HUNG_SECONDS = 0.05, 0.2
    for _ in otel_train.step_iterator(range(600)):
        time.sleep(0.1)
        points = runs.current.reporting.gauges.points()
        if any(value and own.get("hw.state") == "degraded" for _, value, own in points):
            time.sleep(0.2)
            break
"""


def test_gpu_figures_arrive_in_the_conventions_units_and_a_failed_query_costs_only_its_own(
    run_script, receiver, driver
):
    run_script(POLLED, CUDA_VISIBLE_DEVICES="2,1", **driver, **receiver.variables)
    seen = receiver.telemetry
    assert seen.by("hw.gpu.utilization", "hw.id") == {"GPU-10ab": 0.91, "GPU-20ab": 0.92}
    assert seen.by("hw.power", "hw.id", "hw.name", "hw.type") == {("GPU-20ab", "NVIDIA L4", "gpu"): 71.5}
    names = ["hw.gpu.memory.usage", "hw.gpu.memory.limit", "hw.temperature", "hw.energy"]
    assert [seen.by(name, "hw.id")["GPU-10ab"] for name in names] == [5 * 2**30, 24 * 2**30, 64, 143]
    assert seen.by("training.gpu.clock", "training.gpu.clock.domain") == {"sm": 1.98e9, "memory": 6.251e9}
    throttled = seen.by("training.gpu.throttled", "hw.id", "training.gpu.throttle.reason")
    assert {key for key, value in throttled.items() if value} == {
        ("GPU-10ab", "power"),
        ("GPU-20ab", "thermal"),
        ("GPU-20ab", "hardware"),
    }
    assert seen.where("hw.id", "GPU-20ab").by("hw.errors", "error.type") == {"corrected": 3, "uncorrected": 1}
    assert states(seen) == {"GPU-10ab": "ok", "GPU-20ab": "degraded"}


@pytest.mark.parametrize(
    ("setting", "order", "is_known"), [("1", None, False), ("1", "PCI_BUS_ID", True), ("GPU-10ab", None, True)]
)
def test_among_unlike_gpus_an_index_names_none_unless_cuda_counts_as_nvml_does(monkeypatch, setting, order, is_known):
    monkeypatch.setenv("CUDA_DEVICE_ORDER", order or "FASTEST_FIRST")
    cards = [SimpleNamespace(name=name) for name in ("NVIDIA L4", "NVIDIA H100")]
    assert (_is_in_nvmls_order(setting, cards), _is_in_nvmls_order(setting, cards[:1] * 2)) == (is_known, True)


def test_a_hung_query_and_a_lost_gpu_cost_only_their_own_figures(run_script, receiver, driver):
    run_script(POLLED, **driver, **receiver.variables)
    seen = receiver.telemetry
    assert set(seen.by("hw.power", "hw.id")) == {"GPU-20ab"}
    assert set(seen.by("hw.temperature", "hw.id")) == {"GPU-00ab", "GPU-10ab", "GPU-20ab"}
    assert states(seen) == {"GPU-00ab": "ok", "GPU-10ab": "ok", "GPU-20ab": "degraded", "GPU-30ab": "failed"}
    assert seen.by("training.gpu.xid_errors", "hw.id", "training.gpu.xid") == {("GPU-30ab", "79"): 1}


def test_a_name_that_the_binding_lacks_costs_only_its_figure(run_script, receiver, driver):
    lacking = """
    import pynvml
    del pynvml.nvmlDeviceGetTemperature, pynvml.NVML_CLOCK_MEM, pynvml.nvmlDeviceGetCurrentClocksEventReasons
    del pynvml.nvmlEventSetCreate, pynvml.nvmlDeviceGetMaxMigDeviceCount"""
    run_script(lacking + POLLED, CUDA_VISIBLE_DEVICES="2", **driver, **receiver.variables)
    seen = receiver.telemetry
    assert (seen.value("hw.temperature"), seen.value("training.gpu.clock"), seen.value("hw.power")) == (
        None,
        1.98e9,
        71.5,
    )
    assert len(seen.points("training.gpu.throttled")) == 4


def test_a_mig_slice_has_its_own_memory_and_its_cards_temperature_but_not_its_power(run_script, receiver, driver):
    run_script(POLLED, CUDA_VISIBLE_DEVICES="MIG-40ab", **driver, **receiver.variables)
    figures = [receiver.telemetry.by(name, "hw.id") for name in ("hw.gpu.memory.usage", "hw.temperature", "hw.power")]
    assert figures == [{"MIG-40ab": 2**30}, {"MIG-40ab": 64}, {}]


def states(seen):
    return dict(key for key, value in seen.by("hw.status", "hw.id", "hw.state").items() if value)


def test_a_model_on_the_cpu_reports_no_gpus(run_script, receiver, driver):
    script = """
        import time, torch
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(12):
            model(torch.ones(1, 2)).sum().backward()
            optimizer.step()
            time.sleep(0.1)
    """
    run_script(script, **driver, **receiver.variables)
    assert receiver.telemetry.info["training.device.name"] == "cpu"
    assert not [point for point in receiver.telemetry.all_points if point.name.startswith("hw.")]


@pytest.mark.parametrize(
    ("setting", "indices"),
    [(None, [0, 1, 2, 3]), ("2,0", [2, 0]), ("GPU-30ab", [3]), ("GPU-1", [1]), ("", []), ("-1", []), ("1, 9, 2", [1])],
)
def test_visible_devices(setting, indices):
    assert visible(setting, UUIDS) == tuple(UUIDS[index] for index in indices)
