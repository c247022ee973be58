"""Export under gevent, where the SDK's threads may be greenlets that run only while the script yields."""

import signal
import socket
import sys

import pytest

pytestmark = pytest.mark.fresh

GREENLETS = {
    "OTEL_PYTHON_AUTO_INSTRUMENTATION_EXPERIMENTAL_GEVENT_PATCH": "patch_all",
    "OTEL_BSP_SCHEDULE_DELAY": "100",
    "OTEL_METRIC_EXPORT_INTERVAL": "100",
    "OTEL_EXPORTER_OTLP_TIMEOUT": "120",
    "OTEL_TRAIN_EXIT_TIMEOUT": "20",
}
both_protocols = pytest.mark.parametrize("receiver", ["grpc", "http/protobuf"], indirect=True)


@both_protocols
def test_exports_on_the_sdks_schedule_and_urgent_ones_both_arrive(run_script, receiver):
    script = """
        import gevent, otel_train
        for loss in [1.0, float("nan")] * 4:  # a NaN is sent at once
            with otel_train.step():
                otel_train.log(loss=loss)
            gevent.sleep(0.3)
    """
    assert "export is failing" not in run_script(script, **GREENLETS, **receiver.variables).stderr
    assert (len(receiver.telemetry.spans("training.step")), receiver.telemetry.state) == (8, "completed")


@both_protocols
def test_an_export_under_way_at_exit_loses_neither_spans_nor_the_ending(start_script, receiver):
    script = """
        import gevent, otel_train
        for _ in otel_train.step_iterator(range(8)):
            gevent.sleep(0.2)
        print("ending", flush=True)
        input()
    """
    receiver.become("hung")
    running = start_script(script, **GREENLETS, **receiver.variables)
    running.read_line()
    receiver.become("up")
    running.say()
    assert "did not take" not in running.outcome().stderr
    assert (len(receiver.telemetry.spans("training.step")), receiver.telemetry.state) == (8, "completed")


@both_protocols
@pytest.mark.parametrize("patched", ["before the SDK", "by the script"])
def test_nothing_is_lost_to_a_collector_that_keeps_connections_open(run_script, receiver, patched):
    script = """
        from gevent import monkey; monkey.patch_all()
        import otel_train
        from opentelemetry import trace
        def send_theirs():
            trace.get_tracer("theirs").start_span("theirs").end()
            trace.get_tracer_provider().force_flush()
        send_theirs()
        for loss in [1.0, float("nan")] * 2:
            with otel_train.step():
                otel_train.log(loss=loss)
            send_theirs()
    """
    receiver.http_version = "HTTP/1.1"
    receiver.become("slow")  # a socket fails on another thread only when it has to wait
    variables = {name: value for name, value in GREENLETS.items() if "GEVENT" not in name or "SDK" in patched}
    assert "export is failing" not in run_script(script, **variables, **receiver.variables).stderr
    assert [len(receiver.telemetry.spans(name)) for name in ("theirs", "training.step", "training.run")] == [5, 4, 1]
    assert receiver.telemetry.state == "completed"


def test_metrics_that_the_sdks_thread_read_before_the_ending_do_not_arrive_after_it(run_script, receiver):
    script = """
        from time import sleep
        from gevent import monkey; monkey.patch_all()
        import otel_train
        from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader as Reader

        send, delayed = Reader._receive_metrics, []
        def delay_once(*given, **named):
            if not delayed:
                delayed.append(True)
                sleep(1)
            send(*given, **named)

        otel_train.traced_step(int)()
        sleep(1)
        Reader._receive_metrics = delay_once
        while not delayed:
            sleep(0.01)
        otel_train.finish()
        sleep(1.5)
    """
    run_script(script, OTEL_METRIC_EXPORT_INTERVAL="100", **receiver.variables)
    states = [each for each in receiver.telemetry.all_points if each.name == "training.run.status" and each.value]
    names = [each.attributes["training.run.state"] for each in states]
    assert set(names[names.index("completed") :]) == {"completed"}


def test_no_thread_imports_a_module_to_make_its_hub(run_script, receiver):
    """The SDK's threads all make one when the script patches. Two that meet in an import deadlock."""
    script = """
        import importlib, json, sys, time
        from gevent import monkey

        import_module, imported = importlib.import_module, []
        def note(name, *rest):
            if monkey.is_module_patched("_thread") and sys._getframe(1).f_globals["__name__"] == "gevent._config":
                imported.append(name)
            return import_module(name, *rest)
        importlib.import_module = note
        monkey.patch_all()
        time.sleep(0.01)
        import gevent, otel_train
        assert not imported, imported
        gevent.get_hub().resolver
        print(json.dumps(imported))
        otel_train.traced_step(int)()
    """
    assert run_script(script, **receiver.variables).said, "the script no longer sees gevent's imports"


def test_a_greenlets_flush_returns_once_its_span_has_arrived_even_in_a_forked_child(run_script, receiver):
    script = """
        import gevent, os, signal, otel_train
        from opentelemetry import trace
        otel_train.traced_step(int)()
        child = os.fork()
        trace.get_tracer("theirs").start_span("parent" if child else "child").end()
        gevent.spawn(trace.get_tracer_provider().force_flush).get()
        if child:
            os.waitpid(child, 0)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    run_script(script, code=-signal.SIGKILL, **GREENLETS, **receiver.variables)
    assert [len(receiver.telemetry.spans(name)) for name in ("parent", "child")] == [1, 1]


def test_a_hung_collector_holds_up_neither_the_steps_nor_the_exit(run_script):
    script = """
        from gevent import monkey; monkey.patch_all()
        import time, otel_train
        for _ in otel_train.step_iterator(range(30)):
            time.sleep(0.1)
    """
    with socket.create_server(("127.0.0.1", 0)) as hung:
        endpoint = f"http://127.0.0.1:{hung.getsockname()[1]}"
        said = run_script(script, OTEL_EXPORTER_OTLP_ENDPOINT=endpoint, OTEL_EXPORTER_OTLP_TIMEOUT="3600").stderr
    assert "30 steps" in said


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_thread_in_gevent_runs_until_the_last_exit_handler_and_does_not_wake_after_it(run_script, receiver):
    """Python would end it, which at times crashes the process. Our threads wait there while the collector is down."""
    script = """
        from _thread import get_native_id, start_new_thread
        from os import access, write
        from time import sleep
        from gevent import monkey; monkey.patch_all()
        import atexit, gevent, sys, types

        wakes = []
        def poll():
            while True:
                gevent.sleep(0.01)
                wakes.append(get_native_id())

        @atexit.register
        def wait_for_a_wake():
            before = len(wakes)
            while len(wakes) == before:
                sleep(0.01)

        class FreedSlowly:
            def __del__(self, sleep=sleep, write=write, access=access, wakes=wakes):
                sleep(0.5)
                write(1, b"asleep" if access(f"/proc/self/task/{wakes[0]}", 0) else b"ended")

        sys.modules["large"] = types.ModuleType("large")
        sys.modules["large"].model = FreedSlowly()
        start_new_thread(poll, ())
        wait_for_a_wake()  # its hub is made before we are imported, and so can't meet another thread's
        import otel_train
        otel_train.traced_step(int)()
    """
    receiver.become("down")
    assert run_script(script, instrumented=False, **receiver.variables).stdout == "asleep"
