"""The example of an adapter in a package of its own."""

import ast
from pathlib import Path

from support.frameworks import play

from otel_train import adapter

PACKAGE = Path(__file__).parents[2] / "examples" / "otel-train-ignite" / "otel_train_ignite"
SCENES = """
    import torch
    from ignite.engine import Events, create_supervised_evaluator, create_supervised_trainer
    from ignite.metrics import Loss

    DATA, loss = [(torch.ones(2, 1), torch.ones(2, 1))] * 4, torch.nn.functional.mse_loss

    def trainer(**options):
        model = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.zeros_(model.weight)
        engine = create_supervised_trainer(model, torch.optim.SGD(model.parameters(), 0.0), loss, **options)
        engine.evaluator = create_supervised_evaluator(model, {"val_loss": Loss(loss)})
        return engine

    def scene_resumed_with_accumulation():
        engine = trainer(gradient_accumulation_steps=2)
        engine.load_state_dict({"epoch": 1, "max_epochs": 3, "epoch_length": 4})
        engine.run(DATA)
        return sum(map(len, engine._event_handlers.values()))

    def scene_stopped():
        engine = trainer()
        engine.add_event_handler(Events.ITERATION_COMPLETED(once=2), lambda: engine.evaluator.run(DATA))
        engine.add_event_handler(Events.ITERATION_COMPLETED(once=5), engine.terminate)
        engine.run(DATA, max_epochs=9)
        engine.evaluator.run(DATA)

    def scene_failed():
        try:
            trainer().run([*DATA, (torch.ones(2, 3), torch.ones(2, 1))])
        except RuntimeError:
            return "caught"
"""


def test_it_imports_only_the_public_adapter_api():
    nodes = [node for path in PACKAGE.glob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
    imported = {each.name for node in nodes if isinstance(node, ast.Import) for each in node.names}
    imported |= {
        f"{node.module}.{each.name}" for node in nodes if isinstance(node, ast.ImportFrom) for each in node.names
    }
    ours = {name for name in imported if name.partition(".")[0] == "otel_train"}
    assert {"otel_train.adapter.Fit"} < ours <= {f"otel_train.adapter.{name}" for name in adapter.__all__}


def test_resuming_stopping_and_failing(run_script, receiver, ignite_adapter):
    outcome, runs = play(run_script, receiver, SCENES, **ignite_adapter)
    seen = runs["resumed_with_accumulation"]
    assert (seen.step_values("training.step.number"), seen.value("training.run.planned_steps")) == ([3, 4, 5, 6], 6)
    assert (seen.step_values("training.loss"), outcome.said["resumed_with_accumulation"]) == ([1] * 4, 0)
    seen = runs["stopped"]
    assert (seen.value("training.steps"), seen.value("training.run.planned_steps")) == (5, 36)
    assert (seen.span("training.run")["training.run.stop_reason"], seen.scalars) == ("requested", {"val_loss": 1})
    seen = runs["failed"]
    assert (outcome.said["failed"], seen.state, seen.value("training.steps")) == ("caught", "failed", 4)
