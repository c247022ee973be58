"""Lists what a user's program can rely on, one fact to a line.

It uses public names and files only, so that it can describe the commit that is to be kept.
"""

import contextlib
import csv
import importlib
import importlib.metadata
import inspect
import io
import json
import re

import yaml

REQUIRED = "required"  # the one kind of fact that a later release may drop, and may not add to
WITH_A_CALLBACK = "lightning", "transformers", "keras", "dmlcloud"
_POSITIONAL = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
_KEYWORD = inspect.Parameter.KEYWORD_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD


def python_names():
    package = importlib.import_module("otel_train")
    for name in package.__all__:
        yield from _described(f"otel_train.{name}", getattr(package, name))
    yield from (f"import otel_train.adapter.{name}" for name in importlib.import_module("otel_train.adapter").__all__)
    for entry in _entry_points(group="opentelemetry_instrumentor"):
        # The docs name it by its package, wherever the entry point finds it.
        place = re.sub(r"_trainer$", "", entry.name)
        kind = getattr(importlib.import_module(f"otel_train.instrumentation.{place}"), entry.load().__name__)
        yield from _described(f"otel_train.instrumentation.{place}.{kind.__name__}", kind)


def callback(framework):
    module = importlib.import_module(f"otel_train.instrumentation.{framework}")
    yield f"import {module.__name__}.TelemetryCallback"
    yield from _arguments(f"{module.__name__}.TelemetryCallback", module.TelemetryCallback)


def entry_points_and_settings():
    yield from (f"entry-point {entry.group} {entry.name}" for entry in _entry_points())
    for entry in _entry_points(group="opentelemetry_environment_variables"):
        yield from (f"setting {name}" for name in dir(entry.load()) if name.startswith("OTEL_"))


def commands():
    for name in re.findall(r"(?m)^    (\w+) ", _command("--help")[1]):
        yield f"command {name}"
        yield from (f"flag {name} {flag}" for flag in re.findall(r"(?m)^  (--[\w-]+)", _command(name, "--help")[1]))


def outputs(records):
    """`records` holds the runs `complete`, `killed`, `diverged` and `ranks`."""
    for run in "complete", "killed", "diverged", "ranks":
        yield from (f"json report {key}" for key in _keys(json.loads(_command("report", records / run, "--json")[1])))
    for name, runs in ("list", [records]), ("compare", [records / "complete", records / "ranks"]):
        yield from (f"json {name} {key}" for key in _keys(json.loads(_command(name, *runs, "--json")[1])))
        yield from (f"csv {name} {each}" for each in next(csv.reader(_command(name, *runs, "--csv")[1].splitlines())))
    yield from (f"csv export {each}" for each in _command("export", records / "complete")[1].split()[0].split(","))
    endings = {
        "a-bad-verdict": ["report", records / "diverged"],
        "no-such-run": ["report", records / "missing"],
        "a-passed-gate": ["compare", records / "ranks", records / "complete", "--max-slowdown", "5%"],
        "a-failed-gate": ["compare", records / "complete", records / "ranks", "--max-slowdown", "5%"],
    }
    yield from (f"exit-code {name} {_command(*arguments)[0]}" for name, arguments in endings.items())


def telemetry(root):
    """From the reference, which another test holds to the code."""
    sections = dict(re.findall(r"(?ms)^## (\w+)\n(.*?)(?=^## |\Z)", (root / "docs" / "reference.md").read_text()))
    for name, kind, unit in re.findall(r"(?m)^\| `(\S+)` \| (\w+) \| `?(.*?)`? \|", sections["Metrics"]):
        yield f"metric {name} {kind} {unit}".strip()
    for kind in "span", "event", "attribute":
        yield from (f"{kind} {name}" for name in re.findall(r"(?m)^\| `(\S+)` \|", sections[f"{kind.title()}s"]))


def rules(root):
    for path in (root / "deploy" / "prometheus").glob("*.yml"):
        for group in yaml.safe_load(path.read_text()).get("groups", ()):
            for rule in group["rules"]:
                yield f"alert {rule['alert']}" if "alert" in rule else f"rule {rule['record']}"


def all_but_callbacks(root, records):
    return {
        *python_names(),
        *entry_points_and_settings(),
        *commands(),
        *outputs(records),
        *telemetry(root),
        *rules(root),
    }


def _entry_points(**selection):
    return importlib.metadata.distribution("otel-train").entry_points.select(**selection)


def _described(name, value):
    yield f"import {name}"
    if inspect.isclass(value) and issubclass(value, BaseException):
        yield from (f"base {name} {base.__name__}" for base in value.__mro__ if base.__module__ == "builtins")
    elif name.endswith("Instrumentor"):
        yield from (f"member {name}.{each}" for each in ("instrument", "uninstrument") if hasattr(value, each))
    elif callable(value):
        yield from _arguments(name, value)
        yield from (f"member {name}.{each}" for each in dir(value) if inspect.isclass(value) and each[0] != "_")


def _arguments(name, function):
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        if each.kind in _POSITIONAL:
            yield f"positional {name} {place} {each.name}"
        if each.kind in _KEYWORD:
            yield f"keyword {name} {each.name}"
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"any {name} {each.kind.name.lower()}"
        elif each.default is each.empty:
            yield f"{REQUIRED} {name} {each.name}"
        elif isinstance(each.default, str | int | float):
            yield f"default {name} {each.name} {each.default!r}"


def _command(*arguments):
    (script,) = _entry_points(group="console_scripts", name="otel-train")
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()):
        try:
            code = script.load()([str(each) for each in arguments])
        except SystemExit as error:
            code = error.code
    return code, out.getvalue()


def _keys(value, path=""):
    if isinstance(value, dict):
        for key, inner in value.items():
            yield f"{path}.{key}"
            yield from _keys(inner, f"{path}.{key}")
    elif isinstance(value, list):
        for inner in value:
            yield from _keys(inner, f"{path}[]")
