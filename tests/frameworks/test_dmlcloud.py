import pytest
from support.frameworks import needs

SCRIPT = """
    from otel_train.instrumentation.dmlcloud import TelemetryCallback
    import sys, dmlcloud, torch

    class Training(dmlcloud.Stage):
        def pre_stage(self):
            self.model = torch.nn.Linear(2, 1)
            self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)

        def run_epoch(self):
            for value in (1.0, 2.0, 6.0):
                self.model(torch.ones(4, 2)).sum().backward()
                self.optimizer.step()
                for reduction in ("mean", "sum", "min", "max"):
                    self.log(reduction, value, reduction)
            if self.name == "interrupted":
                raise KeyboardInterrupt

    for name, stages in ("two", ["warm", "main"]), ("one", ["interrupted"]):
        pipeline = dmlcloud.Pipeline({"model": {"width": 2}, "place": "${oc.env:PRIVATE}"}, name=name)
        for stage in stages:
            pipeline.append(Training(stage, epochs=2))
        if sys.argv[1] == "callback":
            pipeline.add_callback(TelemetryCallback())
        pipeline.run()
"""


@pytest.mark.parametrize("way", ["instrumentor", "callback"])
def test_a_pipeline_is_a_run_of_stages_and_epochs(run_script, receiver, way):
    needs("dmlcloud")
    run_script(SCRIPT, way, instrumented=way == "instrumentor", PRIVATE="hidden", **receiver.variables)
    whole, stopped = receiver.telemetry.runs()
    run, stages, epochs = whole.span("training.run"), whole.spans("training.stage"), whole.spans("training.epoch")
    assert [(each["training.stage.name"], each.parent) for each in stages] == [("warm", run.id), ("main", run.id)]
    assert [epoch.parent for epoch in epochs] == [stage.id for stage in stages for _ in range(2)]
    assert (run["training.run.name"], run["training.steps"], whole.value("training.run.planned_steps")) == (
        "two",
        12,
        12,
    )
    assert (whole.scalars, epochs[0]["training.scalar.sum"]) == ({"mean": 3, "sum": 9, "min": 1, "max": 6}, 9)
    assert (run["training.hyperparameter.model.width"], "hidden" in str(run.attributes)) == (2, False)
    assert (stopped.state, stopped.value("training.steps")) == ("interrupted", 3)
