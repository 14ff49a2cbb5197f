"""The five loads, their models and their inputs."""

import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np

from benchmarks import BUILD, HERE
from benchmarks.wire import Message, Tensors

_VARIANTS = {"forest": 20_000, "minilm": 1000, "resnet50": 8}
EXPORTERS = ["torch==2.13.0", "transformers", "scikit-learn", "skl2onnx"]


@dataclass(frozen=True)
class Load:
    model: str
    connections: int
    binary: bool = False


LOADS = {
    "W1": Load("forest", 32),
    "W2": Load("forest", 1),
    "W3": Load("minilm", 8),
    "W4": Load("resnet50", 4),
    "W5": Load("resnet50", 4, binary=True),
}


def model_path(name: str) -> Path:
    """Exports the models on first use, in an environment of their own."""
    path = BUILD / "models" / f"{name}.onnx"
    if not path.exists():
        python = BUILD / "venvs" / "exporters" / "bin" / "python"
        subprocess.run([sys.executable, "-m", "venv", python.parents[1]], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *EXPORTERS], check=True)
        subprocess.run([python, HERE / "make_models.py", path.parent], check=True)
    return path


def tokens(rows: int, length: int, seed: int = 0) -> dict[str, np.ndarray]:
    ids = np.random.default_rng(seed).integers(1000, 20000, (rows, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def inputs_for(model: str, seed: int = 0) -> dict[str, np.ndarray]:
    random = np.random.default_rng(seed)
    if model == "forest":
        return {"X": (random.integers(0, 65, (1, 64)) / 4).astype(np.float32)}
    if model == "minilm":
        return tokens(1, 32, seed)
    return {"pixel_values": random.standard_normal((1, 3, 224, 224), dtype=np.float32)}


@cache
def varied_inputs(model: str) -> list[dict[str, np.ndarray]]:
    """The first is the one whose answer is checked."""
    return [inputs_for(model, seed) for seed in range(_VARIANTS[model])]


@cache
def varied(model: str, style: Callable[[Tensors], Message]) -> list[Message]:
    return [*map(style, varied_inputs(model))]


def engine_outputs(path: Path, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    import onnxruntime as ort

    session = ort.InferenceSession(path)
    return dict(zip([output.name for output in session.get_outputs()], session.run(None, inputs), strict=True))


def engine_call(model: str, rows: int):
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    inputs = {name: array.repeat(rows, 0) for name, array in inputs_for(model).items()}
    return partial(ort.InferenceSession(model_path(model), options).run, None, inputs)


@cache
def expected_outputs(model: str) -> dict[str, np.ndarray]:
    return {name: array.copy() for name, array in engine_outputs(model_path(model), inputs_for(model)).items()}
