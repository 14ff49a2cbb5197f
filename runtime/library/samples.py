"""Inputs to run a model on when no request has supplied any."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from modelpool.runtime.core.errors import InvalidInputError, LoadError, TooLargeError
from modelpool.runtime.core.npy import read_npz
from modelpool.runtime.core.specs import MethodSpec, TensorSpec, Values
from modelpool.runtime.core.values import conform_all
from modelpool.runtime.library.predictor import Predictor

# Sizes to try for free axes: a short text, a usual image, and the least.
_FREE_AXIS_SIZES = (32, 224, 1)
_MOST_ELEMENTS = 2**24
_WORDS = ("the", "a", "good", "bad", "is", "not", "time", "data")


def read_example(path: Path, method: MethodSpec) -> Values:
    try:
        state = {one.spec.name: one for one in method.state}
        sent = replace(method, inputs=tuple(spec for spec in method.inputs if spec.name not in state))
        inputs = conform_all(sent, read_npz(path.read_bytes()))
        return inputs | {name: one.zeros(inputs) for name, one in state.items()}
    except InvalidInputError as error:
        raise LoadError(f"{path.name}: {error}") from error
    except OSError as error:
        raise LoadError(f"{path.name}: {error.strerror}") from error


def find_sample(
    predictor: Predictor, method: MethodSpec, example: Path | None = None, known: Values | None = None
) -> Values | None:
    """Inputs that have just run: the user's example, which must, or else the engine's own, or made-up ones."""
    if example is not None:
        inputs = read_example(example, method)
        try:
            predictor.run_validated(method.name, inputs, method.output_names)
        except (InvalidInputError, TooLargeError) as error:
            raise LoadError(f"the trial run on {example.name} failed: {error}") from error
        return inputs
    for inputs in chain([known] if known and known.keys() <= method.inputs_by_name.keys() else [], guesses(method)):
        try:
            predictor.run_validated(method.name, inputs, method.output_names)
        except (InvalidInputError, TooLargeError):
            continue
        return inputs
    return None


def guesses(method: MethodSpec) -> Iterator[Values]:
    """Made-up inputs that fit the method's specs, the likeliest to run first."""
    tried = []
    for size in _FREE_AXIS_SIZES:
        shapes = [_shape(spec, size) for spec in method.required_inputs]
        if shapes not in tried and (size == 1 or sum(map(math.prod, shapes)) <= _MOST_ELEMENTS):
            tried.append(shapes)
            random = np.random.default_rng(0)
            pairs = zip(method.required_inputs, shapes, strict=True)
            inputs = {spec.name: made_up(spec, shape, random) for spec, shape in pairs}
            yield inputs | {one.spec.name: made_up(one.spec, one.zeros(inputs).shape, random) for one in method.state}


def _shape(spec: TensorSpec, free_size: int) -> tuple[int, ...]:
    if spec.shape is None:
        return (1,)
    shape = [size if size >= 0 else free_size if axis else 1 for axis, size in enumerate(spec.shape)]
    for axis, most in enumerate(spec.max_shape or ()):
        # A bound may be the only size that an axis has, so guesses take it: on the first axis, only the last guess.
        if most >= 0 and (axis or free_size == 1):
            shape[axis] = most
    return tuple(shape)


def made_up(spec: TensorSpec, shape: tuple[int, ...], random: np.random.Generator, scale: float = 1) -> Any:
    """Random values that most models accept. Integers are 0 or 1, which is valid as a mask and as an index."""
    if spec.kind == "json":
        return [{}] if shape else {}
    if spec.constant is not None:
        return np.array(spec.constant, spec.numpy_dtype)
    if spec.dtype == "bytes":
        from modelpool.runtime.core.pictures import example_picture

        array = np.full(shape, example_picture(), object)
    elif spec.dtype == "string":
        texts = [" ".join(random.choice(_WORDS, random.integers(1, 5))) for _ in range(math.prod(shape))]
        array = np.array(texts, object).reshape(shape)
    elif spec.numpy_dtype.kind in "iub":
        array = np.asarray(random.integers(0, 2, shape)).astype(spec.numpy_dtype)
        if len(shape) > 1 and shape[-1] > 1:
            array[..., 0] = 1  # a mask of all zeros makes attention divide by zero
    else:
        array = np.asarray(np.round(random.random(shape) * scale, 2)).astype(spec.numpy_dtype)
    if spec.kind == "map":
        return {"a" if spec.key_dtype == "string" else 0: array.item(0)}
    return array if spec.kind == "tensor" else [array]
