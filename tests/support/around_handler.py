"""A handler around a graph, with a module and a data file of its own."""

from support import models
from support.files import put

DOUBLE = "(float[N, 1] x) => (float[N, 1] y) { y = Add(x, x) }"
AROUND = """
from pathlib import Path
import numpy as np
from utils import OFFSET

def load(folder):
    global SCALE
    SCALE = float((folder / "scale.txt").read_text()) * float(Path(__file__).with_name("scale.txt").read_text())

def before(amount: list[float], country: list[str], fee: float = 0.0) -> dict:
    if min(amount) < 0:
        raise ValueError("an amount can't be negative")
    return {"x": np.array(amount)[:, None] * SCALE + OFFSET + fee, "shout": [name.upper() for name in country]}

def after(y: np.ndarray, amount: list[float], shout: list[str]) -> dict:
    return {"gain": y[:, 0] - amount, "country": shout}
"""
ROW = {"amount": [1.5, 2], "country": ["de", "fr"]}


def around(home, offset):
    models.save(models.build(DOUBLE), home / "model.onnx")
    for name, text in {"utils.py": f"OFFSET = {offset}", "scale.txt": "2", "handler.py": AROUND}.items():
        put(home / name, text)
    return home
