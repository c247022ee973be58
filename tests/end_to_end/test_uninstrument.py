"""`uninstrument()` takes back every patch and callback of `compat/`, and the next run applies them again."""

import signal

import pytest

SCRIPT = """
    import _signal, _sitebuiltins, faulthandler, gc, json, logging, os, random, signal, sys, threading, time
    import opentelemetry.sdk.trace.export, opentelemetry.sdk.trace.id_generator as ids
    import IPython, torch

    events = IPython.InteractiveShell.instance().events

    SDK_LOGGER = "opentelemetry.sdk._shared_internal"  # older releases put filters of their own on it

    def state():
        wake_up = signal.set_wakeup_fd(-1)
        return {
            "functions": [id(each) for each in (
                sys.exit, vars(_sitebuiltins.Quitter)["__call__"], signal.set_wakeup_fd, _signal.signal,
                _signal.getsignal, vars(torch.nn.Module)["__call__"], torch.save, SystemExit.code, os._exit,
                faulthandler.enable, faulthandler.disable, faulthandler.is_enabled,
            )],
            "caught": next(line for line in open("/proc/self/status") if line.startswith("SigCgt")),
            "wake_up": wake_up,
            "collector": len(gc.callbacks),
            "cells": [len(events.callbacks[name]) for name in ("pre_run_cell", "post_run_cell")],
            "random": ids.random is random,
            "filters": ["otel_train" in repr(each) for each in logging.getLogger(SDK_LOGGER).filters].count(True),
            "threads": sorted(each.name for each in threading.enumerate() if each.name.startswith("otel-train-")),
        }

    def train():
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            model(torch.ones(1, 2)).sum().backward()
            optimizer.step()

    threading.Thread(target=int).start()  # the C library installs a handler of its own with the first thread
    train()
    before = state()
    from otel_train.instrumentation.torch import TorchInstrumentor
    from otel_train._internal.compat.patches import PATCHES

    TorchInstrumentor().instrument()
    train()
    during = state()
    TorchInstrumentor().uninstrument()
    deadline = time.monotonic() + 60
    while state()["threads"] and time.monotonic() < deadline:
        time.sleep(0.05)
    left = [patch.change for patch in PATCHES if patch.applied]
    print(json.dumps({"before": before, "during": during, "after": state(), "left": left}), flush=True)

    TorchInstrumentor().instrument()
    train()
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(120)
"""


@pytest.mark.parametrize("receiver", ["http/protobuf"], indirect=True)
def test_the_process_is_as_before_and_can_be_instrumented_again(run_script, receiver, tmp_path):
    options = {"IPYTHONDIR": str(tmp_path), "OTEL_TRAIN_EXIT_TIMEOUT": "60", **receiver.variables}
    outcome = run_script(SCRIPT, instrumented=False, code=-signal.SIGTERM, **options)
    said = outcome.said
    before, during = said["before"], said["during"]
    assert [name for name in before if before[name] == during[name]] == ["wake_up"]  # ours is hidden from the script
    assert not set(before["functions"]) & set(during["functions"])
    assert (said["after"], said["left"]) == (before, [])

    ends = [(run["training.run.state"], run["training.steps"]) for run in receiver.telemetry.spans("training.run")]
    assert ends == [
        ("completed", 3),
        ("interrupted", 3),
    ]
