"""Data to train on, and training with no worker process."""

from functools import cache

import numpy as np

from modelpool.runtime.releases.training_records import TrainingOptions
from modelpool.service.training.trainer import Trainer


@cache
def shifted_digits():
    """scikit-learn's digits, moved one pixel to the right."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = np.pad(digits.images, ((0, 0), (0, 0), (1, 0)))[:, :, :8]
    return {"X": images.reshape(-1, 64).astype(np.float32), "labels": digits.target}


def held_out(rows, seed=0):
    """The rows that the default split keeps out of training."""
    return np.random.default_rng(seed).permutation(rows)[: round(rows / 5)]


def fine_tune(path, arrays, **options):
    """The trained file, and the report."""
    np.savez(data := path.with_name("data.npz"), **arrays)
    trainer = Trainer(path, data, TrainingOptions(**{"epochs": 100} | options), 2)
    while trainer.advance():
        pass
    return (out := path.with_stem(f"{path.stem}-trained")), trainer.save(out)
