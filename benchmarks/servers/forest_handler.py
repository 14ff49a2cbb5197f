"""The two functions that every server runs around the forest."""

import numpy as np


def before(pixels: list[list[float]]) -> dict:
    return {"X": np.array(pixels, np.float32) * 16}


def after(probabilities: np.ndarray) -> dict:
    confidence = probabilities.max(1)
    return {"digit": probabilities.argmax(1), "confidence": confidence, "is_sure": confidence > 0.5}
