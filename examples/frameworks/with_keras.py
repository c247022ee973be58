"""Set KERAS_BACKEND to tensorflow, jax or torch."""

import job
import keras

model = keras.Sequential([keras.Input([job.FEATURES]), keras.layers.Dense(job.HIDDEN, "tanh"), keras.layers.Dense(1)])
model.compile(keras.optimizers.Adam(0.01), "mse")
saving = keras.callbacks.ModelCheckpoint(job.temporary_folder() / "model.keras")
model.fit(*job.arrays(), job.BATCH_SIZE, job.EPOCHS, validation_data=job.arrays(32), callbacks=[saving])
