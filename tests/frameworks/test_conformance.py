"""One job, in every framework's unedited example."""

from pathlib import Path

import pytest
from support.frameworks import REPEATED_SAVES, needs

EXAMPLES = Path(__file__).parents[2] / "examples" / "frameworks"
FLOPS = 288 * (4 * 16 * 32 + 6 * 32)  # the first layer's input needs no gradient
CASES = {  # what it needs; its variables, or their fixture; the framework named; its evaluations; its FLOPs
    "pytorch": (["torch"], {}, "torch", 0, FLOPS),
    "lightning": (["lightning"], {}, "lightning", 3, FLOPS),
    "fabric": (["lightning"], {}, "torch", 0, FLOPS),
    "transformers": (["accelerate"], {}, "transformers", 3, FLOPS),
    "accelerate": (["accelerate"], {}, "torch", 0, FLOPS),
    "keras torch": (["keras"], {"KERAS_BACKEND": "torch"}, "keras", 3, FLOPS),
    "keras jax": (["keras", "jax"], {"KERAS_BACKEND": "jax"}, "keras", 3, FLOPS),
    "keras tensorflow": (["keras", "tensorflow"], {"KERAS_BACKEND": "tensorflow"}, "keras", 3, None),
    "tensorflow": (["tensorflow"], {"KERAS_BACKEND": "tensorflow"}, None, 0, None),
    "jax": (["optax", "orbax"], {}, "jax", 3, FLOPS),
    "ray": (["ray"], "only_ray", "torch", 0, FLOPS),
    "dmlcloud": (["dmlcloud"], {}, "dmlcloud", 0, FLOPS),
    "ignite": (["ignite"], "ignite_adapter", "ignite", 3, FLOPS),
}


@pytest.mark.parametrize("case", CASES)
def test_every_framework_gives_the_same_figures(run_script, receiver, request, case):
    packages, variables, framework, evaluations, flops = CASES[case]
    needs(*packages)
    if isinstance(variables, str):
        variables = request.getfixturevalue(variables)
    print(run_script(EXAMPLES / f"with_{case.split()[0]}.py", **variables, **receiver.variables).stderr)
    runs = receiver.telemetry.spans("training.run")
    ranks = [receiver.telemetry.where("training.rank", run["training.rank"]) for run in runs]
    assert (len(ranks), len({run["training.run.id"] for run in runs})) == (2 if case == "ray" else 1, 1)
    assert sum(seen.value("training.samples") for seen in ranks) == 288
    assert sum(seen.value("training.flops") or 0 for seen in ranks) == (flops or 0)
    saves = [12, 24, 36] + [36] * (REPEATED_SAVES if case == "transformers" else 0)
    for seen in ranks:
        assert (seen.value("training.steps"), seen.value("training.run.planned_steps")) == (36, 36)
        assert [span["training.steps"] for span in seen.spans("training.epoch")] == [12, 12, 12]
        assert [span["training.step.number"] for span in seen.spans("training.checkpoint")] == saves
        assert len(seen.spans("training.evaluation")) == evaluations
        assert all(0 < loss < 10 for loss in seen.step_values("training.loss"))
        assert (seen.state, seen.info.get("training.framework")) == ("completed", framework)
        assert seen.named("mistake") == []
        assert sum(seen.phases.values()) == pytest.approx(seen.value("training.run.elapsed_time"))
    first = receiver.telemetry.where("training.rank", 0)
    assert all(span["training.checkpoint.size"] > 2000 for span in first.spans("training.checkpoint"))
