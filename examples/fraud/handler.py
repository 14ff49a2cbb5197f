import numpy as np

THRESHOLD = 0.8


def before(amount: list[float], usual_amount: list[float], country: list[str]) -> dict:
    if min(amount + usual_amount, default=1) <= 0:
        raise ValueError("amounts must be above 0")
    return {"surprise": np.log(np.divide(amount, usual_amount)), "country": [code.upper() for code in country]}


def after(probabilities: np.ndarray) -> dict:
    risk = probabilities[:, 1]
    return {"risk": risk, "block": risk >= THRESHOLD}
