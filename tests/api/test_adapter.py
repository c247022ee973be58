"""`otel_train.adapter`, as the author of an adapter uses it."""

import inspect
import math
import re
import time
from pathlib import Path
from types import ModuleType

import pytest

import otel_train
from otel_train import adapter
from otel_train._internal.util import diagnostics
from otel_train.adapter import Fit, FitCallback, FrameworkProbe, guarded

PAGE = (Path(__file__).parents[2] / "docs" / "adapters.md").read_text()
SECTIONS = dict(re.findall(r"(?ms)^### `?(\w+)`?\n(.*?)(?=^### |\Z)", PAGE))


def rows(section):
    """The first table's names, each with its arguments."""
    table = re.search(r"(?m)(^\|.*\n)+", SECTIONS[section])[0]
    return dict(re.findall(r"(?m)^\| `(\w+)(.*?)` \|", table))


def arguments(value):
    if not callable(value):
        return ""
    bare = [each.replace(annotation=each.empty) for each in inspect.signature(value).parameters.values()]
    return str(inspect.Signature([each for each in bare if each.name != "self"]))


def test_the_page_lists_every_name_with_its_arguments():
    assert sorted([*SECTIONS.keys() - {"Functions"}, *rows("Functions")]) == sorted(adapter.__all__)
    assert rows("Functions") == {name: arguments(getattr(adapter, name)) for name in rows("Functions")}
    assert set(adapter.__all__) == {name for name in dir(adapter) if name[0] != "_"}


def test_the_page_lists_the_members_of_each_class(finish):
    fit = Fit("toy")
    fit.end()
    for made, extra in (fit, {"Fit": arguments(Fit)}), (FitCallback(), {}):
        public = {name: arguments(getattr(made, name)) for name in dir(made) if name[0] != "_"}
        assert rows(type(made).__name__) == {**public, **extra}
    for made in FrameworkProbe(ModuleType("toy")), type("Instrumentor", (adapter.Instrumentor,), {})():
        listed = rows(type(made).__name__)
        assert listed == {name: arguments(getattr(made, name)) for name in listed}


@pytest.fixture
def toy(tmp_path):
    """The files of the page's guide."""
    for name, source in re.findall(r"(?s)`(\w+\.py)`.*?```python\n(.*?)```", PAGE):
        (tmp_path / name).write_text(source)
    return """
        from toy_adapter import ToyInstrumentor
        import json, sys
        ToyInstrumentor().instrument()
        early = [name for name in ("toy", "toy_probe", "otel_train._internal.hooks.fit") if name in sys.modules]
        import toy
        toy.Trainer().fit({batches}, epochs=2)
        ToyInstrumentor().uninstrument()
        print(json.dumps([early, hasattr(toy.Trainer.fit, "__wrapped__")]))
    """


def test_the_guides_adapter_reports_a_run_and_is_undone(run_script, receiver, toy):
    outcome = run_script(toy.format(batches=[[1, 3], [4, 5, 6]]), instrumented=False, **receiver.variables)
    seen = receiver.telemetry
    assert outcome.said == [[], False]
    assert (seen.step_values("training.loss"), seen.value("training.samples")) == ([2, 5, 2, 5], 10)
    assert (seen.info["training.framework"], seen.value("training.run.planned_steps")) == ("toy", 4)
    assert [span["training.steps"] for span in seen.spans("training.epoch")] == [2, 2]
    assert [span["training.checkpoint.size"] for span in seen.spans("training.checkpoint")] == [7, 7]
    assert (seen.state, seen.span("training.run")["training.hyperparameter.epochs"]) == ("completed", 2)


def test_the_frameworks_exception_reaches_the_script_and_fails_the_run(run_script, receiver, toy):
    outcome = run_script(toy.format(batches=[[1], []]), instrumented=False, code=1, **receiver.variables)
    assert "ZeroDivisionError" in outcome.stderr
    seen = receiver.telemetry
    assert (seen.state, [span.failed for span in seen.spans("training.step")]) == ("failed", [False, True])


def test_a_fit_reports_all_that_it_is_told(finish):
    model = {"weights": [0.0]}
    fit = Fit("toy", model=model, hyperparameters=[{"lr": 0.5}, {"api_key": "abc"}], parameters=(10, 4))
    fit.resumed(100)
    fit.plan(steps=7)
    fit.enter("stage", "warm")
    fit.enter("epoch")
    with adapter.phase("data"):
        time.sleep(0.05)
    fit.begin_step()
    for loss in 1, 2.5, "no number":
        fit.add_loss(loss)
    fit.end_step(samples=8, count=2)
    fit.begin_step()
    fit.drop_step()
    with adapter.ignored():
        adapter.log({"hidden": 1})
    with adapter.evaluation():
        adapter.log({"val": {"loss": 0.25}, "note": "text"})
    assert Fit.current() is fit
    fit.end(reason="max_time")
    seen = finish()
    run, step = seen.span("training.run"), seen.span("training.step")
    assert (step["training.step.number"], step["training.loss"], step["training.samples"]) == (102, 3.5, 8)
    assert 0.05 <= step["training.step.time.data"] <= step.seconds
    assert (seen.value("training.run.planned_steps"), run["training.run.stop_reason"]) == (107, "max_time")
    assert seen.span("training.epoch").parent == seen.span("training.stage").id
    assert (seen.scalars, len(seen.spans("training.evaluation"))) == ({"val/loss": 0.25}, 1)
    assert (run["training.hyperparameter.lr"], "abc" in run.attributes.values()) == (0.5, False)
    assert (seen.info["training.parameters"], Fit.current()) == (10, None)


class Callback(FitCallback):
    @guarded
    def step(self, action):
        if self.fit:
            self.fit.begin_step()
            action(self.fit)
            self.fit.end_step()


@pytest.mark.parametrize(
    "mistake",
    [
        lambda fit: 1 / 0,
        lambda fit: fit.enter("epochs"),
        lambda fit: fit.plan(steps="many"),
        lambda fit: fit.resumed(None),
        lambda fit: adapter.phase("lunch").__enter__(),
        lambda fit: adapter.checkpoint("model.bin", "write"),
        lambda fit: adapter.log({"accuracy": 1}, "median"),
    ],
)
def test_a_mistake_in_a_callback_ends_its_fit_with_one_warning(finish, monkeypatch, capsys, mistake):
    callback = Callback()
    callback.fit = Fit("toy")
    callback.step(id)
    monkeypatch.setattr(diagnostics, "strict", False)
    for _ in range(2):
        callback.step(mistake)
    assert (callback.fit, capsys.readouterr().err.count("switched off")) == (None, 1)
    seen = finish()
    assert (seen.state, seen.value("training.steps")) == ("completed", 1)


def test_the_guard_lets_through_the_error_that_the_script_asked_for(finish):
    otel_train.init(on_nonfinite="raise")
    callback = Callback()
    callback.fit = Fit("toy")
    with pytest.raises(otel_train.NonFiniteError):
        callback.step(lambda fit: fit.add_loss(math.nan))
    callback.end_fit()
