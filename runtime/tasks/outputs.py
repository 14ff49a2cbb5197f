"""A model's output for one row, as an embedding, a score or a label."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from modelpool.runtime.core.errors import InvalidInputError
from modelpool.runtime.core.specs import Array, Values
from modelpool.runtime.tasks.task import Options

# Each takes [tokens, size]. There is no padding left to mask.
POOLINGS: dict[str, Callable[[Array], Array]] = {
    "mean": lambda tokens: tokens.mean(0),
    "cls": lambda tokens: tokens[0],
    "max": lambda tokens: tokens.max(0),
    "lasttoken": lambda tokens: tokens[-1],
    "mean_sqrt_len_tokens": lambda tokens: tokens.sum(0) / len(tokens) ** 0.5,
    "pooler": np.ravel,
}
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "none": lambda logits: logits,
    "sigmoid": lambda logits: np.exp(-np.logaddexp(0, -logits)),
    "softmax": lambda logits: np.exp(logits - np.logaddexp.reduce(logits)),
}
_LEAST_NORM = 1e-12


@dataclass
class Embedder:
    pooling: str
    normalize: bool
    dimensions: int | None
    stage = "pool"

    def __call__(self, output: Array, options: Options) -> Values:
        vector = POOLINGS[self.pooling](output[0].astype(np.float32, copy=False))
        vector = (_unit(vector) if self.normalize and options.get("normalize", True) else vector)[: self.dimensions]
        if (asked := options.get("dimensions")) and asked > len(vector):
            raise InvalidInputError(f'"dimensions" is {asked}, but the model gives {len(vector)}')
        if options.get("normalize", asked):
            vector = _unit(vector[:asked])
        return {"embedding": vector[None, :asked].copy()}  # a view would keep every token's vector alive


@dataclass
class Scorer:
    activation: str
    stage = "score"

    def __call__(self, output: Array, options: Options) -> Values:
        return {"score": _scores(output, options.get("activation", self.activation))}


@dataclass
class Classifier:
    activation: str
    labels: Sequence[str]
    stage = "label"

    def __call__(self, output: Array, options: Options) -> Values:
        scores, best = _scores(output, options.get("activation", self.activation)), int(output[0].argmax())
        if len(scores) != len(self.labels):
            raise InvalidInputError(f"the graph gives {len(scores)} scores for {len(self.labels)} labels")
        return {"label": np.array([self.labels[best]], object), "score": scores[[best]], "scores": scores[None]}


def _unit(vector: Array) -> Array:
    return vector / max(float(np.sqrt(np.square(vector).sum())), _LEAST_NORM)


def _scores(logits: Array, activation: str) -> Array:
    return ACTIVATIONS[activation](logits[0].astype(np.float64).ravel()).astype(np.float32)
