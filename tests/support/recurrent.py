"""Models that remember earlier requests."""

import numpy as np

from support import models

STATE = 'state = { h = "h_next" }\nbatching = "on"\n'
TALLY = """
def predict(x: float, state: dict) -> dict:
    state["total"] = state.get("total", 0) * {decay} + x
    if x < 0:
        raise ValueError("x is negative")
    state["ballast"] = bytes(int(x))
    return {{"total": state["total"]}}
"""


def gru(seed=0):
    """As PyTorch exports one, with the rows on its state's second axis."""
    random = np.random.default_rng(seed)
    return models.build(
        """(float[N, 3] x, float[1, N, 4] h) => (float[N, 4] y, float[1, N, 4] h_next) {
            steps = Unsqueeze(x, first)
            all, h_next = GRU<hidden_size = 4>(steps, w, r, "", "", h)
            y = Squeeze(h_next, first)
        }""",
        first=[0],
        w=random.standard_normal((1, 12, 3), np.float32),
        r=random.standard_normal((1, 12, 4), np.float32),
    )


def lone_run(model, steps):
    """What the engine gives for one caller's inputs, in order."""
    state, answers = np.zeros((1, len(steps[0]), 4), np.float32), []
    for x in steps:
        y, state = models.direct(model, {"x": np.array(x, np.float32), "h": state}).values()
        answers.append(y)
    return answers
