"""The small regression that every example here trains: 3 epochs of 12 steps, with a checkpoint after each."""

import atexit
import shutil
import tempfile
from pathlib import Path

import numpy as np

EPOCHS, SAMPLES, BATCH_SIZE, FEATURES, HIDDEN = 3, 96, 8, 16, 32
STEPS = EPOCHS * SAMPLES // BATCH_SIZE


def arrays(samples=SAMPLES):
    x = np.random.default_rng(samples).normal(size=(samples, FEATURES)).astype("float32")
    return x, np.tanh(x.sum(axis=1, keepdims=True))


def loader(samples=SAMPLES, **options):
    from torch.utils.data import DataLoader

    return DataLoader(list(zip(*arrays(samples), strict=True)), BATCH_SIZE, **options)


def network():
    from torch import nn

    return nn.Sequential(nn.Linear(FEATURES, HIDDEN), nn.Tanh(), nn.Linear(HIDDEN, 1))


def temporary_folder():
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
