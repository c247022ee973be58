import pytest
from support.fake_record import report_of
from support.frameworks import needs, play

HEAD = """
    import cloudpickle, functools, time, jax, numpy as np, optax, otel_train
    from jax import lax, numpy as jnp

    compiled, traced = [], []
    listen = jax.monitoring.register_event_duration_secs_listener
    listen(lambda name, *_, **__: compiled.append("backend_compile" in name))
    X, W = jnp.ones((4, 8)), jnp.full((8, 8), 0.1)

    def loss_of(w, x):
        traced.append(1)
        return jnp.tanh(x @ w).mean()

    def sgd(w, x, loss_of=loss_of):
        loss, gradient = jax.value_and_grad(loss_of)(w, x)
        return w - 0.1 * gradient, loss

    def repeat(step, w, batches):
        losses = []
        for x in batches:
            w, loss = step(w, x)
            losses.append(float(loss))
        return losses
"""
SCENES = """
    def scene_by_hand():
        compiled.clear()
        step, evaluate = jax.jit(sgd, donate_argnums=0), jax.jit(loss_of)
        losses = repeat(step, W + 0, [X, X, X[:2], X])
        return losses, float(evaluate(W, X)), len(traced), sum(compiled)

    def scene_layers():
        def deep(ws, x):
            return lax.scan(jax.checkpoint(lambda h, w: (jnp.tanh(h @ w), None)), x, ws)[0].sum()
        repeat(jax.jit(functools.partial(sgd, loss_of=deep)), jnp.stack([W] * 12), [X])

    def scene_convolution():
        def twice(w, x):
            return lax.conv(jnp.tanh(lax.conv(x, w, (1, 1), "SAME")), w, (2, 2), "VALID").sum()
        repeat(jax.jit(functools.partial(sgd, loss_of=twice)), jnp.ones((3, 3, 2, 2)), [jnp.ones((5, 3, 8, 8))])

    def scene_late():
        step, large = jax.jit(sgd), jnp.ones((1000, 1000))
        w, loss = jax.block_until_ready(step(large, large))
        began = time.perf_counter()
        for _ in range(20):
            w, loss = step(w, large)
        ran_ahead = not loss.is_ready()
        loss.block_until_ready()
        return ran_ahead, 20 / (time.perf_counter() - began)

    def scene_evaluated_late():
        step, many, waited = jax.jit(sgd), jnp.ones((400_000, 8)), []
        slow = jax.jit(lambda w, x: lax.scan(lambda h, _: (jnp.tanh(h @ w), None), x, length=40)[0].mean())
        for _ in range(3):
            repeat(step, W, [X] * 10)
            began = time.perf_counter()
            float(slow(W, many))
            waited.append(time.perf_counter() - began)
        return waited

    def scene_marked():
        inside = jax.jit(otel_train.traced_step(sgd))
        return repeat(otel_train.traced_step(inside, samples=9), W, [X] * 3)

    def scene_split():
        optimizer = optax.adam(0.1)

        @jax.jit
        def gradients(w, x):
            loss, gradient = jax.value_and_grad(loss_of)(w, x)
            return gradient, loss, (x @ w > 0).mean(), jnp.linalg.norm(gradient)

        @jax.jit
        def update(w, state, gradient):
            updates, state = optimizer.update(gradient, state)
            return optax.apply_updates(w, updates), state

        w, state, losses = W, optimizer.init(W), []
        for apply in [update] * 2 + [update.__wrapped__] * 2:
            parts = [gradients(w, X) for _ in range(2)]
            w, state = apply(w, state, parts[0][0] + parts[1][0])
            losses.append(float(parts[0][1]) + float(parts[1][1]))
        return losses

    def scene_flax():
        from flax import nnx
        model = nnx.Linear(8, 2, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)

        @nnx.jit
        def step(model, optimizer, batch):
            traced.append(1)
            loss, gradients = nnx.value_and_grad(lambda model: model(batch["x"]).mean())(model)
            optimizer.update(model, gradients)
            return loss

        traced.clear()
        return [float(step(model, optimizer, {"x": X})) for _ in range(3)], len(traced)

    class Holder:
        @functools.partial(jax.jit, static_argnums=0)
        def double(self, x):
            return 2 * x

    def scene_still_a_jitted_function():
        jitted = jax.jit(loss_of)
        results = Holder().double(1), jax.grad(jitted)(W, X).sum(), jitted.lower(W, X).compile()(W, X)
        again = cloudpickle.loads(cloudpickle.dumps(jitted))(W, X)
        looks = jitted.__name__, jitted.__module__, isinstance(jitted, jax.stages.Wrapped)
        return [*map(float, results), float(again), *looks]
"""
SCAN = """
    optimizer = optax.sgd(0.1)

    def step(w, x):
        return optax.apply_updates(w, optimizer.update(jax.grad(loss_of)(w, x), optimizer.init(w))[0]), None

    epoch = jax.jit(lambda w: lax.scan(step, w, jnp.stack([X] * 5))[0])
"""
STEP_FLOPS = 2 * 2 * 8 * 8  # for each row; the input needs no gradient


def test_jitted_functions_are_steps_by_what_they_do_and_run_as_without_us(run_script, receiver, tmp_path):
    needs("jax", "optax", "flax")
    outcome, runs = play(run_script, receiver, HEAD + SCENES)
    said, bare = (
        outcome.said,
        play(run_script, receiver, HEAD + SCENES, instrumented=False, OTEL_SDK_DISABLED="true")[0],
    )
    (ran_ahead, true_rate), waited = said.pop("late"), said.pop("evaluated_late")
    assert said == {name: result for name, result in bare.said.items() if not name.endswith("late")}

    def totals(name):
        return [runs[name].value(f"training.{figure}") for figure in ("steps", "samples", "flops")]

    assert (totals("by_hand"), len(runs["by_hand"].spans("training.evaluation"))) == ([4, 14, 14 * STEP_FLOPS], 1)
    assert runs["by_hand"].step_values("training.loss") == said["by_hand"][0]
    assert runs["by_hand"].phases["compilation"] > runs["by_hand"].phases["evaluation"]
    recorded = report_of("by_hand", "--dir", tmp_path)
    assert recorded["recompilations"] == said["by_hand"][2] - 2  # each function's first trace is none
    assert "sgd: an argument was float32[4, 8], and is now float32[2, 8]" in str(recorded["recompilation_reasons"])
    assert totals("layers") == [1, 4, 12 * 4 * 6 * 8 * 8]
    assert totals("convolution") == [1, 5, 2 * 5 * (3 * 3 * 2 * 2) * (2 * 64 + 3 * 16)]
    # The host's own times would give a hundred times as much.
    assert (ran_ahead, 1 / 3 < runs["late"].value("training.step.throughput") / true_rate < 3) == (True, True)
    evaluations = runs["evaluated_late"].spans("training.evaluation")
    assert [each.seconds for each in evaluations] == pytest.approx(waited, rel=0.4)
    assert (totals("marked"), runs["marked"].step_values("training.loss")) == ([3, 27, 12 * STEP_FLOPS], said["marked"])
    assert outcome.stderr.count("put @traced_step above @jax.jit") == 1
    assert (totals("split")[:2], runs["split"].step_values("training.loss")) == ([4, 32], pytest.approx(said["split"]))
    assert (totals("flax"), runs["flax"].step_values("training.loss")) == ([3, 12, 12 * 4 * 8 * 2], said["flax"][0])
    assert runs["still_a_jitted_function"].all_spans == []


def test_steps_in_a_scan_are_not_guessed_and_the_advice_for_them_works(run_script, receiver):
    needs("jax", "optax")
    unseen = run_script(HEAD + SCAN + "    epoch(epoch(W))", **receiver.variables)
    assert ("traced_step(count=" in unseen.stderr, receiver.telemetry.all_points) == (True, [])
    marked = HEAD + SCAN + "    epoch = otel_train.traced_step(epoch, count=5); epoch(epoch(W))"
    assert "no steps were seen" not in run_script(marked, **receiver.variables).stderr
    assert [receiver.telemetry.value(f"training.{name}") for name in ("steps", "flops")] == [10, 40 * STEP_FLOPS]
