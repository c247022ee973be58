"""What piles up, or is lost, over many steps, runs or warnings."""

import threading

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from support.monitoring import eventually

import otel_train
from otel_train._internal.util import diagnostics
from otel_train.instrumentation.torch import TorchInstrumentor

train = otel_train.traced_step(lambda: 1.0)


def test_a_stalled_step_is_in_the_histogram_though_most_are_not(finish, shared_receiver):
    def stalls_there(seen):  # a busy machine may cause others
        return [each for each in seen.named("stall") if each["training.step.number"] == 25_001]

    otel_train.init(stall_timeout=0.5, first_step_timeout=0.5)
    for number in otel_train.step_iterator(range(30_000)):
        if number == 25_000:
            (stall,) = shared_receiver.wait_for(stalls_there)
    durations = finish().value("training.step.duration")
    assert durations.count < 15_000
    assert durations.max >= stall["training.run.idle_time"] >= 0.5


def test_runs_with_providers_of_their_own_leave_no_threads_behind(finish):
    def threads():
        return sum(each.name.startswith("otel-train") for each in threading.enumerate())

    exporters, after_first = [], None
    for _ in range(30):
        provider = TracerProvider(shutdown_on_exit=False)
        exporters.append(InMemorySpanExporter())
        provider.add_span_processor(SimpleSpanProcessor(exporters[-1]))
        meters = MeterProvider([InMemoryMetricReader()], shutdown_on_exit=False)
        with otel_train.init(tracer_provider=provider, meter_provider=meters, summary=False):
            train()
        after_first = after_first or threads()
    eventually(lambda: threads() <= after_first, seconds=20)
    assert [len(each.get_finished_spans()) for each in exporters] == [2] * 30


def test_a_synchronous_exporter_that_hangs_holds_up_neither_the_steps_nor_the_exit(run_script):
    script = """
        import threading, otel_train
        from opentelemetry.sdk.trace import TracerProvider, export
        class Hung(export.SpanExporter):
            def export(self, spans):
                threading.Event().wait()
        provider = TracerProvider()
        provider.add_span_processor(export.SimpleSpanProcessor(Hung()))
        otel_train.init(tracer_provider=provider, exit_timeout=1)
        for _ in otel_train.step_iterator(range(50_000)):
            pass
    """
    assert "50,000 steps" in run_script(script, instrumented=False).stderr


def test_a_new_warning_is_shown_however_many_came_before(finish, capsys):
    for number in [*range(300), *range(300)]:
        diagnostics.warn_once(f"warning {number}")
    assert capsys.readouterr().err.splitlines() == [f"otel-train: warning {number}" for number in range(300)]


def test_a_mistake_that_is_new_at_every_step_does_not_flood_stderr(finish, capsys):
    for number in otel_train.step_iterator(range(1000)):
        otel_train.log({f"text {number}": "words"})
        otel_train.log(a=1, reduction=f"mean {number}")
    finish()
    assert len(capsys.readouterr().err.splitlines()) < 250


def test_the_last_run_of_a_long_sweep_still_has_series_of_its_own(finish):
    names = [f"value_{number}" for number in range(150)]
    for trial in range(20):  # 3,000 series in all, and the SDK takes 2,000 of one metric
        with otel_train.init(summary=False, dir="none"), otel_train.step():
            otel_train.log(dict.fromkeys(names, trial))
    assert finish().newest().scalars == dict.fromkeys(names, 19)


def test_a_sweep_that_uninstruments_after_each_trial_still_has_series_of_its_own(finish):
    names = [f"value_{number}" for number in range(150)]
    instrumentor = TorchInstrumentor()
    for trial in range(20):
        instrumentor.instrument()
        with otel_train.init(summary=False, dir="none"), otel_train.step():
            otel_train.log(dict.fromkeys(names, trial))
        instrumentor.uninstrument()
    assert finish().newest().scalars == dict.fromkeys(names, 19)


def test_a_run_leaves_the_histograms_when_it_leaves_the_other_metrics(finish):
    for _ in range(70):
        with otel_train.init(summary=False, dir="none"):
            train()
    seen = finish()
    counted = seen.by("training.steps", "training.run.id")
    assert len(counted) == 65
    assert seen.by("training.step.duration", "training.run.id").keys() == counted.keys()
