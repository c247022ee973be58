import gc
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
import uuid
from pathlib import Path

import pytest
from hypothesis import settings
from support.receiver import Receiver
from support.scripts import Forked, Fresh, WarmServers

for name in [name for name in os.environ if name.startswith(("OTEL_", "SLURM_", "TRACEPARENT"))]:
    del os.environ[name]
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["XDG_STATE_HOME"] = (STATE := tempfile.TemporaryDirectory()).name
CLEAN_ENVIRONMENT = dict(os.environ)

settings.register_profile("quick", derandomize=True, max_examples=100, deadline=None, database=None)
settings.load_profile("quick")


pytest_plugins = ["support.scheduling"]


def pytest_itemcollected(item):
    if {"start_script", "program", "serve"} & set(item.fixturenames):
        item.add_marker("subprocess")
    if any("CUDA" in mark.kwargs.get("reason", "") for mark in item.iter_markers("skipif")):
        item.add_marker("gpu")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session")
def shared_receiver():
    # Never stopped: this process's providers flush to it once more at exit.
    return Receiver("http/protobuf")


@pytest.fixture
def finish(shared_receiver, monkeypatch, tmp_path_factory):
    """For training in this process. Call it to end the run, and get what reached the receiver."""
    import otel_train
    from otel_train._internal.runtime import runs
    from otel_train._internal.util import diagnostics
    from otel_train.instrumentation.torch import TorchInstrumentor

    name = uuid.uuid4().hex
    ours = {"OTEL_TRAIN_RUN_NAME": name, "OTEL_TRAIN_STRICT": "1", "OTEL_TRAIN_EXIT_TIMEOUT": "60"}
    ours["OTEL_TRAIN_DIR"] = str(tmp_path_factory.getbasetemp() / "records")
    for variable, value in {**shared_receiver.variables, **ours}.items():
        monkeypatch.setenv(variable, value)
    monkeypatch.setattr(diagnostics, "_said", set())
    monkeypatch.setattr(diagnostics, "strict", True)
    runs.start_afresh()
    for group in vars(shared_receiver.telemetry).values():
        group.clear()
    gc.freeze()  # the hooks look among all objects for optimizers and profilers, and would find earlier tests'

    def end():
        otel_train.finish()
        return shared_receiver.telemetry.where("training.run.name", name)

    yield end
    gc.unfreeze()
    otel_train.finish()
    if TorchInstrumentor().is_instrumented_by_opentelemetry:  # any `Fit` switches it on
        TorchInstrumentor().uninstrument()
    assert runs.enabled


@pytest.fixture(scope="module", autouse=True)
def garbage_collected():
    """`finish` hides earlier tests' garbage from the collector too."""
    yield
    gc.collect()


@pytest.fixture
def receiver(request):
    started = Receiver(getattr(request, "param", "grpc"))
    yield started
    started.stop()


@pytest.fixture(scope="session")
def warm_servers():
    return WarmServers(CLEAN_ENVIRONMENT)


@pytest.fixture
def start_script(request, tmp_path, warm_servers):
    started, all_fresh = [], request.node.get_closest_marker("fresh") is not None

    def start(source, *arguments, instrumented=True, fresh=False, flags=(), launcher=(), before=(), **variables):
        """`fresh`: in a new interpreter, for a test of start-up or of the order of imports."""
        script = source
        if isinstance(source, str):
            script = tmp_path / "train.py"
            if not script.exists() or script.read_text() != textwrap.dedent(source):  # another rank may be reading it
                script.write_text(textwrap.dedent(source))
        environment = {**CLEAN_ENVIRONMENT, "OTEL_TRAIN_STRICT": "1", **variables}
        line = [*launcher, script, *arguments]
        if fresh or all_fresh or flags or before or not (server := warm_servers.of(line[0], variables)):
            prefix = [Path(sys.executable).with_name("opentelemetry-instrument"), *flags] if instrumented else []
            started.append(Fresh([*before, *prefix, sys.executable, *line], tmp_path, environment))
        else:
            asked = {"arguments": line, "folder": tmp_path, "variables": environment}
            started.append(Forked(server.socket, instrumented=instrumented, **asked))
        return started[-1]

    # Under `nohup` or `&` these are ignored, and a child would inherit that.
    for number in (signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    yield start
    for process in started:
        process.kill_session()


@pytest.fixture
def run_script(start_script):
    return lambda *arguments, code=0, **options: start_script(*arguments, **options).outcome(code)


@pytest.fixture(scope="session")
def program():
    """Finds a system program. A missing one fails in CI, and skips the test elsewhere."""

    def find(name):
        if path := shutil.which(name):
            return path
        return (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")

    return find


@pytest.fixture(scope="session")
def driver(tmp_path_factory, program):
    """Variables that put a stand-in in place of NVIDIA's library."""
    if sys.platform != "linux":
        pytest.skip("the stand-in is built for Linux")
    folder = tmp_path_factory.mktemp("driver")
    source = Path(__file__).parent / "hardware" / "nvml_stand_in.c"
    subprocess.run([program("cc"), "-shared", "-fPIC", source, "-o", folder / "libnvidia-ml.so.1"], check=True)
    return {"LD_LIBRARY_PATH": str(folder)}


@pytest.fixture
def live():
    """The figures of the run that is going on in this process, as the next export would have them."""
    from otel_train._internal.runtime import runs

    def read():
        with runs.caught_up(run := runs.current) as core:
            core.tick((now := time.perf_counter()) + 1)
            return run.reporting.read(now)

    return read
