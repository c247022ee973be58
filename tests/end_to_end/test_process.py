"""What the package does to a process: with no training, no collector, or no `opentelemetry-instrument`."""

import socket

import pytest
from support.launchers import NO_EXPORT

API_SCRIPT = """
    import json, random, sys, time
    import otel_train
    from opentelemetry import trace

    random.seed(0)
    state = random.getstate()
    for number in otel_train.step_iterator(range(5), samples=2):
        otel_train.log(loss=number)
        time.sleep(0.15)
    provider = type(trace.get_tracer_provider()).__name__
    print(json.dumps({"torch": "torch" in sys.modules, "random": random.getstate() == state, "provider": provider}))
    sys.exit(int(sys.argv[1]) if sys.argv[1:] else 0)
"""


@pytest.mark.fresh
def test_the_first_steps_import_nothing(run_script, receiver):
    """Under `torch.profiler`, an import can garble the trace of PyTorch 2.4."""
    script = """
        import json, sys, threading, torch
        model, imported = torch.nn.Linear(4, 1), []
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        class Finder:
            def find_spec(name, *_):
                if threading.current_thread() is threading.main_thread() and not name.startswith("torch"):
                    imported.append(name)
        sys.meta_path.insert(0, Finder)
        for _ in range(3):
            model(torch.ones(2, 4)).sum().backward()
            optimizer.step()
        print(json.dumps(imported))
    """
    assert (run_script(script, **receiver.variables).said, receiver.telemetry.value("training.steps")) == ([], 3)


@pytest.mark.fresh
def test_a_process_that_never_trains_is_silent_and_imports_no_framework(run_script, receiver, tmp_path):
    script = """
        import json, sys, threading
        loaded = [name for name in ("torch", "numpy", "safetensors", "pynvml") if name in sys.modules]
        print(json.dumps([loaded, [each.name for each in threading.enumerate() if "otel-train" in each.name]]))
    """
    outcome = run_script(script, OTEL_TRAIN_TOTAL_STEPS="many", **receiver.variables)
    assert (outcome.said, outcome.stderr, receiver.requests) == ([[], []], "", 0)
    assert [path.name for path in tmp_path.iterdir()] == ["train.py"]


def test_inference_is_silent_and_its_facts_do_not_pile_up(run_script, receiver):
    script = """
        import gc, json, torch
        model = torch.nn.Linear(2, 1)
        torch.save(model.state_dict(), "model.pt")
        model.load_state_dict(torch.load("model.pt", weights_only=True))
        x = torch.ones(2)
        import otel_train._internal.core.run  # as a full queue does
        before = len(gc.get_objects())
        for _ in range(100_000):
            model(x)
        print(json.dumps(len(gc.get_objects()) - before))
    """
    outcome = run_script(script, **receiver.variables)
    assert (outcome.stderr, receiver.requests) == ("", 0)
    assert outcome.said < 30_000


@pytest.mark.parametrize("switch", [{"OTEL_SDK_DISABLED": "True"}, {"OTEL_PYTHON_DISABLED_INSTRUMENTATIONS": "torch"}])
def test_it_can_be_switched_off(run_script, receiver, switch):
    script = """
        import json, os, torch, otel_train
        model = torch.nn.Linear(2, 1)
        model(torch.ones(2)).backward()
        torch.optim.SGD(model.parameters()).step()
        if "OTEL_SDK_DISABLED" in os.environ:
            with otel_train.init(), otel_train.epoch(), otel_train.step(), otel_train.checkpoint("a"):
                otel_train.log(loss="low")
            otel_train.step_end()
            assert [otel_train.traced_step(abs)(each) for each in otel_train.step_iterator([-1])] == [1]
        print(json.dumps(torch.nn.Module.__call__.__code__.co_filename))
    """
    outcome = run_script(script, **receiver.variables, **switch)
    assert (outcome.stderr, receiver.requests) == ("", 0)
    assert outcome.said.endswith("module.py")


@pytest.mark.parametrize("receiver", ["grpc", "http/protobuf"], indirect=True)
@pytest.mark.fresh
def test_under_plain_python_the_api_exports_through_providers_of_its_own(run_script, receiver):
    outcome = run_script(API_SCRIPT, instrumented=False, **receiver.variables)
    assert outcome.said == {"torch": False, "random": True, "provider": "ProxyTracerProvider"}
    seen = receiver.telemetry
    assert (seen.step_values("training.loss"), seen.value("training.samples")) == ([0, 1, 2, 3, 4], 10)
    assert (seen.state, len(seen.events)) == ("completed", 2)


def test_with_no_endpoint_there_is_only_the_summary_and_a_word_on_a_bad_setting(run_script):
    outcome = run_script(API_SCRIPT, instrumented=False, OTEL_TRAIN_TOTAL_STEPS="lots")
    warning, headline = (line for line in outcome.stderr.splitlines() if not line.startswith(" "))
    assert "OTEL_TRAIN_TOTAL_STEPS='lots'" in warning
    assert "20_000" in warning
    assert headline.endswith("5 steps")


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
@pytest.mark.parametrize("collector", ["refusing", "hung"])
def test_a_dead_collector_costs_one_line_and_neither_the_exit_code_nor_the_random_state(
    run_script, protocol, collector
):
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if collector == "hung":
            port.listen()
        outcome = run_script(
            API_SCRIPT,
            "7",
            code=7,
            OTEL_EXPORTER_OTLP_ENDPOINT=f"http://127.0.0.1:{port.getsockname()[1]}",
            OTEL_EXPORTER_OTLP_PROTOCOL=protocol,
            OTEL_EXPORTER_OTLP_TIMEOUT="3600",  # so the process ends only if we leave the exporters behind
            OTEL_TRAIN_EXIT_TIMEOUT="500ms",
            OTEL_TRAIN_SUMMARY="off",
        )
    assert outcome.said["random"]
    (complaint,) = outcome.stderr.splitlines()
    assert complaint.startswith("otel-train: ")


@pytest.mark.parametrize("instrumented", [True, False])
@pytest.mark.parametrize("first", ["", "import grpc; grpc.insecure_channel('127.0.0.1:1')"], ids=["", "gRPC in use"])
def test_loader_workers_survive_being_forked_while_an_export_hangs(run_script, instrumented, first):
    script = f"""
        import torch, otel_train
        {first}
        loader = torch.utils.data.DataLoader(torch.ones(4, 2), num_workers=2, multiprocessing_context="fork")
        for _ in range(40):
            for batch in otel_train.step_iterator(loader):
                pass
    """
    with socket.create_server(("127.0.0.1", 0)) as hung:
        endpoint = f"http://127.0.0.1:{hung.getsockname()[1]}"
        outcome = run_script(
            script, instrumented=instrumented, OTEL_EXPORTER_OTLP_ENDPOINT=endpoint, OTEL_TRAIN_EXIT_TIMEOUT="0"
        )
    assert "160 steps" in outcome.stderr
    assert all(line.startswith(("otel-train: ", " ")) for line in outcome.stderr.splitlines())


def test_a_script_that_started_grpc_itself_is_exported_all_the_same(run_script, receiver):
    script = """
        import grpc, otel_train
        channel = grpc.insecure_channel("127.0.0.1:1")
        for _ in otel_train.step_iterator(range(3)):
            pass
    """
    run_script(script, OTEL_TRAIN_EXIT_TIMEOUT="60", **receiver.variables)
    assert (len(receiver.telemetry.spans("training.step")), receiver.telemetry.state) == (3, "completed")


@pytest.mark.parametrize(
    ("flags", "name"),
    [([], "train"), (["--train_run_name", "log"], "log"), (["--train_run_name=a", "--service_name=b", "--"], "a")],
)
@pytest.mark.fresh
def test_whatever_follows_the_programs_name_reaches_it_untouched(run_script, flags, name):
    script = "import json, sys, otel_train; otel_train.traced_step(int)(); print(json.dumps(sys.argv[1:]))"
    arguments = ["--config", "a.yaml", "--train", "--log", "--exp=1", "--metrics", "--trace", "--", "-h", "", "a b"]
    arguments += ["--version", "--train_run_name", "theirs"]
    outcome = run_script(script, *arguments, flags=flags, **NO_EXPORT)
    assert (outcome.said, f"otel-train: {name} completed" in outcome.stderr) == (arguments, True)


@pytest.mark.parametrize("broken", ["optimizers.OptimizerProbe.install", "models.ModelInfo.__init__"])
@pytest.mark.parametrize("strict", [True, False])
def test_strict_raises_a_fault_of_ours_before_the_first_step_too(run_script, broken, strict):
    script = f"""
        import torch
        from otel_train._internal.adapters.torch.model import calls as models
        from otel_train._internal.adapters.torch.optim import optimizers
        from otel_train.instrumentation.torch import TorchInstrumentor
        {broken} = lambda *_: 1 / 0
        TorchInstrumentor().instrument()
        torch.nn.Linear(1, 1)(torch.ones(1))
    """
    said = run_script(script, instrumented=False, code=int(strict), OTEL_TRAIN_STRICT=str(strict)).stderr
    assert ("ZeroDivisionError" in said, "switched off" in said) == (True, not strict)


def test_processes_with_one_seed_have_different_ids(run_script, receiver):
    script = "import random, otel_train; random.seed(0); otel_train.traced_step(int)()"
    for _ in range(2):
        run_script(script, **receiver.variables)
    first, second = receiver.telemetry.spans("training.run")
    assert first.trace != second.trace
    assert first["training.run.id"] != second["training.run.id"]


@pytest.mark.parametrize("receiver", ["grpc", "http/protobuf"], indirect=True)
@pytest.mark.parametrize("instrumented", [True, False])
def test_a_forked_child_that_trains_has_a_run_of_its_own(run_script, receiver, instrumented):
    script = """
        import multiprocessing, otel_train
        def train(steps):
            for _ in otel_train.step_iterator(range(steps)):
                pass
        train(2)
        child = multiprocessing.get_context("fork").Process(target=train, args=[5])
        child.start()
        child.join()
    """
    said = run_script(script, instrumented=instrumented, **receiver.variables).stderr
    assert [run.value("training.steps") for run in receiver.telemetry.runs()] == [2, 5]
    assert "5 steps" in said


@pytest.mark.any_release
def test_ten_times_the_steps_leave_no_more_objects_behind(run_script, receiver):
    script = """
        import json, sys, otel_train
        from opentelemetry import trace
        train, blocks = otel_train.traced_step(lambda: 1.0, samples=1), []
        for steps in (20_000, 200_000):
            for _ in range(steps):
                train()
            trace.get_current_span().get_span_context()  # folds what is queued
            blocks.append(sys.getallocatedblocks())
        print(json.dumps(blocks))
    """
    first, second = run_script(script, **receiver.variables).said
    assert second - first < 20_000
    assert receiver.telemetry.value("training.steps") == 220_000


def test_the_launcher_imports_only_the_settings(run_script):
    imports = run_script("", PYTHONPROFILEIMPORTTIME="1").stderr
    assert (
        imports.count(" otel_train._internal.schema.settings\n"),
        imports.count(" otel_train._internal.runtime\n"),
    ) == (2, 1)


@pytest.mark.fresh
def test_a_process_that_never_trains_imports_neither_the_core_nor_the_api(run_script):
    script = """
        import json, sys, otel_train
        loaded = [f"otel_train._internal.{name}" in sys.modules for name in ("core.run", "core.intervals", "api")]
        listed = set(otel_train.__all__) <= set(dir(otel_train))
        from otel_train import *
        print(json.dumps([loaded, listed, log is otel_train.log, hasattr(otel_train, "logg")]))
    """
    assert run_script(script).said == [[False] * 3, True, True, False]
