import argparse
import inspect
import os
import time

import pytest
import torch
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import otel_train
from otel_train._internal.runtime import runs
from otel_train._internal.schema import settings
from otel_train._internal.sinks.otel import spans
from otel_train._internal.util import diagnostics

train = otel_train.traced_step(lambda: 1.0, tokens=100)


def test_init_describes_the_run_and_outranks_the_environment(finish, monkeypatch):
    monkeypatch.setenv("OTEL_TRAIN_TOTAL_STEPS", "7")
    otel_train.init(
        run_id="abc",
        total_steps=1e3,
        start_step=500,
        flops_per_token=6e3,
        peak_flops="312T",
        model=torch.nn.Linear(8, 2),
        rank=3,
        world_size=4,
    )
    train(), train()
    seen = finish()
    assert seen.step_values("training.step.number") == [501, 502]
    assert [seen.value(f"training.{name}") for name in ("steps", "run.planned_steps", "flops")] == [2, 1000, 1.2e6]
    assert seen.value("training.mfu") == pytest.approx(seen.value("training.step.throughput") * 6e5 / 312e12)
    expected = {"training.run.id": "abc", "training.rank": 3, "training.world_size": 4, "training.parameters": 18}
    assert expected.items() <= seen.info.items()


def test_arguments_are_read_as_their_variables_are(finish, capsys):
    otel_train.init(summary=0, run_name="", flops_per_step="", flops_per_token=1, exit_timeout="01:30:00")
    train()
    assert finish().value("training.flops") == 100
    assert capsys.readouterr().err == ""


def test_every_setting_is_an_argument_of_init():
    assert set(settings.TABLE) <= set(inspect.signature(otel_train.init).parameters)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"total_steps": -1}, ValueError),
        ({"total_steps": 2.5}, ValueError),
        ({"total_steps": True}, TypeError),
        ({"total_step": 5}, TypeError),
        ({"peak_flops": "fast"}, ValueError),
        ({"run_name": 5}, TypeError),
        ({"step_spans": "some"}, ValueError),
        ({"rank": 2, "world_size": 2}, ValueError),
        ({"flops_per_step": 1, "flops_per_token": 1}, ValueError),
        ({"model": "gpt2"}, TypeError),
        ({"hyperparameters": [1]}, TypeError),
        ({"meter_provider": TracerProvider(shutdown_on_exit=False)}, TypeError),
    ],
)
def test_a_wrong_argument_raises_at_once_and_the_current_run_goes_on(finish, arguments, error):
    train()
    with pytest.raises(error, match=next(iter(arguments))):
        otel_train.init(**arguments)
    train()
    assert finish().value("training.steps") == 2


def test_two_runs_in_one_process_each_have_their_own_figures_and_state(finish):
    with otel_train.init():
        train()
    for error in (RuntimeError, KeyboardInterrupt):
        with pytest.raises(error), otel_train.init():  # noqa: PT012
            train(), train()
            raise error
    each = finish().runs()
    assert [(run.value("training.steps"), run.state) for run in each] == [
        (1, "completed"),
        (2, "failed"),
        (2, "interrupted"),
    ]
    assert [run.span("training.run").failed for run in each] == [False, True, False]
    assert [event.name for event in each[1].events] == ["training.run.start", "training.run.end"]


def test_hyperparameters_are_on_the_run_without_secrets(finish):
    configuration = argparse.Namespace(
        lr=0.1,
        model={"layers": [2, 3], "tokenizer": "gpt2", "hub_token": "hunter2"},
        max_tokens=512,
        seed=2**64,
        password=1234,
        WANDB_API_KEY="hunter2",
        data="https://me:hunter2@host/data?key=hunter2",
        settings=os.environ,
        argv=["--key", "hunter2"],
        client=object(),
    )
    otel_train.init(hyperparameters=configuration)
    train()
    prefix = "training.hyperparameter."
    attributes = finish().span("training.run").attributes
    assert {name.removeprefix(prefix): value for name, value in attributes.items() if name.startswith(prefix)} == {
        "lr": 0.1,
        "model.layers": "[2, 3]",
        "model.tokenizer": "gpt2",
        "max_tokens": 512,
        "data": "https://host/data",
        **dict.fromkeys(["model.hub_token", "password", "WANDB_API_KEY", "settings", "argv"], "[withheld]"),
    }


def test_given_providers_get_the_run_and_the_scripts_own_spans_nest_in_it(finish):
    exporter, reader, provider = InMemorySpanExporter(), InMemoryMetricReader(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    tracer = provider.get_tracer("script")
    with tracer.start_as_current_span("job"):
        otel_train.init(tracer_provider=provider, meter_provider=MeterProvider([reader]))
        with otel_train.epoch():
            for number in range(1, 103):
                with otel_train.step():
                    if number in (2, 102):
                        tracer.start_span(f"in step {number}").end()
        tracer.start_span("in the run").end()
        assert finish().all_spans == []
        tracer.start_span("after").end()
    finished = {span.context.span_id: span for span in exporter.get_finished_spans()}
    parents = {span.name: finished[span.parent.span_id].name for span in finished.values() if span.parent}
    assert parents == {
        "training.run": "job",
        "training.epoch": "training.run",
        "training.step": "training.epoch",
        "in step 2": "training.step",
        "in step 102": "training.epoch",
        "in the run": "training.run",
        "after": "job",
    }
    (scope,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
    assert next(each for each in scope.metrics if each.name == "training.steps").data.data_points[0].value == 102


def test_traceparent_is_the_runs_parent(finish, monkeypatch):
    monkeypatch.setenv("TRACEPARENT", f"00-{'ab' * 16}-{'cd' * 8}-01")
    train()
    run = finish().span("training.run")
    assert (run.trace, run.parent) == ("ab" * 16, "cd" * 8)


@pytest.mark.parametrize(
    ("variables", "rank", "world_size"),
    [
        ({"SLURM_NTASKS": "4", "SLURM_PROCID": "0"}, 0, 1),
        ({"SLURM_NTASKS": "4", "SLURM_PROCID": "0", "RANK": "1", "WORLD_SIZE": "2"}, 1, 2),
        ({"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "2"}, 2, 4),
        ({"RANK": "first", "WORLD_SIZE": "2"}, 0, 1),
    ],
)
def test_the_rank_comes_from_the_launcher_and_only_rank_0_prints(
    finish, monkeypatch, capsys, variables, rank, world_size
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    train()
    info = finish().info
    assert (info["training.rank"], info["training.world_size"]) == (rank, world_size)
    assert ("completed" in capsys.readouterr().err) == (rank == 0)


def test_the_summary_names_the_setting_for_each_missing_figure(finish, capsys):
    train(), train()
    finish()
    summary = capsys.readouterr().err
    assert "completed" in summary
    assert "2 steps" in summary
    missing = summary[summary.index("missing") :]
    for setting in ("SAMPLES_PER_STEP", "FLOPS_PER_STEP", "PEAK_FLOPS", "TOTAL_STEPS"):
        assert f"OTEL_TRAIN_{setting}" in missing

    otel_train.init(samples_per_step=4, flops_per_step="1G", peak_flops="100P", total_steps=2)
    train(), train()
    finish()
    summary = capsys.readouterr().err
    assert "% of 100 PFLOP/s" in summary
    assert "missing" not in summary


def test_the_summary_can_be_silenced(finish, monkeypatch, capsys):
    monkeypatch.setenv("OTEL_TRAIN_SUMMARY", "off")
    train()
    assert finish().value("training.steps") == 1
    assert capsys.readouterr() == ("", "")


def test_a_fault_in_export_is_one_warning_and_the_summary_still_comes(finish, monkeypatch, capsys):
    monkeypatch.delenv("OTEL_TRAIN_STRICT")
    monkeypatch.setattr(diagnostics, "strict", False)
    monkeypatch.setattr(spans, "_attributes", lambda record: 1 / 0)
    assert [train() for _ in range(3)] == [1.0] * 3
    finish()
    said = capsys.readouterr().err
    assert said.count("switched off") == 1
    assert "3 steps" in said


def test_an_older_runs_figures_are_read_less_often_but_at_once_for_an_anomaly(finish):
    otel_train.init()

    def steps_shown(loss, seconds_later):
        with otel_train.step():
            otel_train.log(loss=loss)
        with runs.caught_up(run := runs.current) as core:
            core.tick(began + seconds_later)
            run.reporting.post_if_due(began + seconds_later)
        runs.shared.outbox.send()
        return run.reporting.gauges.figures.steps

    began = time.perf_counter()
    with runs.shared.facts.guard.lock:  # keeps the background thread out
        shown = [steps_shown(*each) for each in [(1.0, 60), (1.0, 63.5), (1.0, 64), (float("nan"), 64.5)]]
    assert shown == [1, 1, 3, 4]
