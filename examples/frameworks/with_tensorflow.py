"""A custom TensorFlow loop, which has nothing for a hook to see, and so uses the explicit API."""

import job
import keras
import tensorflow as tf

import otel_train

model = keras.Sequential([keras.Input([job.FEATURES]), keras.layers.Dense(job.HIDDEN, "tanh"), keras.layers.Dense(1)])
optimizer, folder = keras.optimizers.Adam(0.01), job.temporary_folder()
otel_train.init(total_steps=job.STEPS, model=model)


@otel_train.traced_step(samples=lambda x, y: len(x))
@tf.function
def train_step(x, y):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((model(x) - y) ** 2)
    optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
    return loss


for _ in range(job.EPOCHS):
    with otel_train.epoch():
        for x, y in tf.data.Dataset.from_tensor_slices(job.arrays()).batch(job.BATCH_SIZE):
            train_step(x, y)
    with otel_train.checkpoint(folder / "model.weights.h5"):
        model.save_weights(folder / "model.weights.h5")
