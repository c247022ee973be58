import math

import pytest
from support.frameworks import needs, play

SCENES = """
    from otel_train.instrumentation.keras import TelemetryCallback
    import math, os, keras, numpy as np, otel_train

    def zero_model(**options):
        layer = keras.layers.Dense(1, kernel_initializer="zeros", use_bias=False)
        model = keras.Sequential([keras.Input([1]), layer])
        model.compile(keras.optimizers.SGD(0.0), "mae", **options)
        return model

    def fit(targets, model=None, **options):
        y = np.array(targets, "float32")[:, None]
        options = {"batch_size": 1, "shuffle": False, "verbose": 0, "callbacks": [], **options}
        if os.environ["OWN"]:
            options["callbacks"] = [*options["callbacks"], *[TelemetryCallback() for _ in os.environ["OWN"]]]
        return (model or zero_model()).fit(np.ones_like(y), y, **options).history

    def scene_losses():
        told = []
        listener = keras.callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: told.append(logs))
        model = zero_model(metrics=["mse"])
        history = fit([1, 1, 10], model, callbacks=[listener], validation_data=(np.ones((2, 1)), np.ones((2, 1))))
        model.save("model.keras")
        return told, sorted(history), os.path.getsize("model.keras")

    def scene_weights():
        keras.utils.set_random_seed(0)
        layers = keras.layers
        model = keras.Sequential([keras.Input([1]), layers.Dense(9), layers.Dropout(0.5), layers.Dense(1)])
        model.compile("adam", "mse")
        history = fit(range(10), model, batch_size=4, epochs=2, shuffle=True)
        return history, [each.tolist() for each in model.get_weights()]

    def scene_nan():
        fit([1, math.inf, 1])

    def scene_resumed():
        fit([1, 1, 1], initial_epoch=2, epochs=9, callbacks=[keras.callbacks.EarlyStopping("loss", patience=1)])

    def scene_several_at_once():
        fit([1, 2, 3, 4, 5], zero_model(steps_per_execution=2))

    def scene_hidden_by_another_step():
        fit([1, 2, math.inf, 4, 5, 6], zero_model(steps_per_execution=2))

    def scene_traced_within():
        model = zero_model()
        if keras.backend.backend() != "torch":
            framework = __import__(keras.backend.backend())
            inner = (getattr(framework, "function", None) or framework.jit)(model.train_step)
            model.__class__ = type("Within", (keras.Sequential,), {"train_step": lambda _, *args: inner(*args)})
        return fit([1, 3], model)

    def scene_by_hand():
        fit([1], model := zero_model())
        return [float(model.train_on_batch(np.ones((2, 1)), np.full((2, 1), y))) for y in (3.0, 4.0)]
"""


@pytest.mark.parametrize(("backend", "own"), [("torch", ""), ("jax", ""), ("tensorflow", "xx"), ("jax", "x")])
def test_keras_reports_each_steps_own_loss_and_trains_as_without_us(run_script, receiver, backend, own):
    needs("keras", backend)
    options = {"KERAS_BACKEND": backend, "OWN": own, "instrumented": own != "x"}
    outcome, runs = play(run_script, receiver, SCENES, **options)
    bare, _ = play(run_script, receiver, SCENES, **{**options, "OWN": "", "instrumented": False})
    sizeless = [{**each.said, "losses": each.said["losses"][:2]} for each in (outcome, bare)]
    assert sizeless[0] == sizeless[1]

    told, _, size = outcome.said["losses"]
    seen = runs["losses"]
    assert ([logs["loss"] for logs in told], seen.step_values("training.loss")) == ([1, 1, 4], [1, 1, 10])
    assert (seen.scalars, len(seen.spans("training.evaluation"))) == ({"mse": 34, "val_loss": 1, "val_mse": 1}, 1)
    assert (seen.span("training.checkpoint")["training.checkpoint.size"], seen.info["training.parameters"]) == (size, 1)
    assert runs["weights"].step_values("training.samples") == [4, 4, 2] * 2
    assert runs["nan"].step_values("training.loss")[:2] == [1, math.inf]
    assert [event["training.step.number"] for event in runs["nan"].named("nonfinite")] == [2]

    seen = runs["resumed"]
    assert (seen.step_values("training.step.number"), seen.value("training.run.planned_steps")) == ([*range(7, 13)], 27)
    assert (seen.state, seen.span("training.run")["training.run.stop_reason"]) == ("completed", "early_stopping")
    seen = runs["several_at_once"]
    assert (seen.step_values("training.step.number"), seen.step_values("training.loss")) == ([2, 4, 5], [2, 4, 5])
    assert (seen.step_values("training.step.count"), seen.value("training.steps")) == ([2, 2, None], 5)
    assert [event["training.step.number"] for event in runs["hidden_by_another_step"].named("nonfinite")] == [4]
    assert runs["traced_within"].value("training.steps") == 2
    assert runs["by_hand"].step_values("training.loss") == [1, 3, 4]
