"""For tests of frameworks that not every environment has."""

import importlib.metadata
import importlib.util
import os
import sys
import textwrap

import pytest

# Transformers 4.46 writes its last checkpoint twice.
REPEATED_SAVES = int(importlib.metadata.version("transformers").startswith("4.46."))

_SCENES = """
import json, os, otel_train
said = {}
for name, scene in [(name, scene) for name, scene in globals().items() if name.startswith("scene_")]:
    os.environ["OTEL_TRAIN_RUN_NAME"] = name[6:]
    said[name[6:]] = scene()
    otel_train.finish()
print()
print(json.dumps(said))
"""


def needs(*packages):
    """The oldest environment, on Python 3.10, has only some. In CI the newest must have them all."""
    for package in packages:
        if importlib.util.find_spec(package) is None:
            required = os.environ.get("CI") and sys.version_info >= (3, 11)
            (pytest.fail if required else pytest.skip)(f"{package} is not installed")


def play(run_script, receiver, script, **options):
    """Run each `scene_*` function as a run of its own, in one process: a framework takes long to import."""
    outcome = run_script(
        textwrap.dedent(script) + _SCENES, OTEL_TRAIN_EXIT_TIMEOUT="60", **receiver.variables, **options
    )
    print(outcome.stderr)
    return outcome, {name: receiver.telemetry.where("training.run.name", name).newest() for name in outcome.said}
