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
        wait_for_a_wake()  # its hub imports modules, which two threads can't do at once under gevent
        import otel_train
        otel_train.traced_step(int)()
    """
    receiver.become("down")
    assert run_script(script, instrumented=False, **receiver.variables).stdout == "asleep"
