"""Request styles. Each turns named arrays into a body and its headers."""

import io
import json

import numpy as np

Tensors = dict[str, np.ndarray]
Message = tuple[bytes, dict[str, str]]


def _json(value: object) -> Message:
    return json.dumps(value, separators=(",", ":")).encode(), {"Content-Type": "application/json"}


def _npy(array: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def named(inputs: Tensors) -> Message:
    return _json({name: array.tolist() for name, array in inputs.items()})


def native(inputs: Tensors) -> Message:
    return _json({"inputs": {name: array.tolist() for name, array in inputs.items()}})


def npy(inputs: Tensors) -> Message:
    (array,) = inputs.values()
    return _npy(array), {"Content-Type": "application/x-npy"}


def npz(inputs: Tensors) -> Message:
    buffer = io.BytesIO()
    np.savez(buffer, **inputs)
    return buffer.getvalue(), {"Content-Type": "application/x-npz", "Accept": "application/x-npz"}


def read_outputs(body: bytes) -> Tensors:
    """Flat arrays from any of the servers' answers."""
    answer = dict(np.load(io.BytesIO(body))) if body.startswith(b"PK") else json.loads(body)
    if isinstance(answer, list):
        (answer,) = answer
    answer = answer.get("outputs", answer)
    if isinstance(answer, list):
        answer = {tensor["name"]: tensor["data"] for tensor in answer}
    return {name: np.ravel(data) for name, data in answer.items()}


def check_outputs(body: bytes, expected: Tensors, tolerance: float = 1e-4) -> None:
    got = read_outputs(body)
    for name, array in expected.items():
        np.testing.assert_allclose(got[name], array.ravel(), rtol=1e-3, atol=tolerance)
