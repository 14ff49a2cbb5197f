"""A handler that waits 50 ms, as for a feature store."""

import asyncio

import numpy as np


async def before(pixels: list[list[float]]) -> dict:
    await asyncio.sleep(0.05)
    return {"X": np.array(pixels, np.float32) * 16}


def after(probabilities: np.ndarray) -> dict:
    return {"confidence": probabilities.max(1)}
