import functools

import jax
import jax.numpy as jnp
import job
import numpy as np
import optax
import orbax.checkpoint as ocp
from tqdm import trange


def loss_of(weights, x, y):
    return jnp.mean((jnp.tanh(x @ weights["hidden"]) @ weights["output"] - y) ** 2)


@functools.partial(jax.jit, donate_argnums=(0, 1))
def train_step(weights, state, x, y):
    loss, gradients = jax.value_and_grad(loss_of)(weights, x, y)
    updates, state = optimizer.update(gradients, state)
    return optax.apply_updates(weights, updates), state, loss


hidden = jax.random.normal(jax.random.key(0), (job.FEATURES, job.HIDDEN)) * 0.1
weights, optimizer = {"hidden": hidden, "output": jnp.zeros((job.HIDDEN, 1))}, optax.adam(0.01)
state, validate = optimizer.init(weights), jax.jit(loss_of)
batches = job.loader(collate_fn=lambda rows: [np.stack(column) for column in zip(*rows, strict=True)])
with ocp.CheckpointManager(job.temporary_folder()) as checkpoints:
    for epoch in trange(job.EPOCHS):
        for x, y in batches:
            weights, state, loss = train_step(weights, state, x, y)
        print(f"validation loss {validate(weights, *job.arrays(32)):.3f}")
        checkpoints.save(epoch, args=ocp.args.StandardSave(weights))
