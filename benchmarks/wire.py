"""Request styles. Each turns named arrays into a body and its headers."""

import base64
import io
import json

import msgpack
import numpy as np

Tensors = dict[str, np.ndarray]
Message = tuple[bytes, dict[str, str]]
KEY = "a-key-for-the-benchmark-alone"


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


def instances(inputs: Tensors) -> Message:
    (array,) = inputs.values()
    return _json({"instances": array.tolist()})


def with_key(inputs: Tensors) -> Message:
    body, headers = native(inputs)
    return body, headers | {"Authorization": f"Bearer {KEY}"}


def npy(inputs: Tensors) -> Message:
    (array,) = inputs.values()
    return _npy(array), {"Content-Type": "application/x-npy"}


def npz(inputs: Tensors) -> Message:
    buffer = io.BytesIO()
    np.savez(buffer, **inputs)
    return buffer.getvalue(), {"Content-Type": "application/x-npz", "Accept": "application/x-npz"}


def named_list(inputs: Tensors) -> Message:
    """BentoML batches over one argument that is a list."""
    return _json({"inputs": [{name: array.tolist() for name, array in inputs.items()}]})


def multipart(inputs: Tensors) -> Message:
    mark = "bench-7f3a9c1e5b"
    head = '--{0}\r\nContent-Disposition: form-data; name="{1}"; filename="{1}.npy"\r\n\r\n'
    parts = b"".join(head.format(mark, name).encode() + _npy(array) + b"\r\n" for name, array in inputs.items())
    return parts + f"--{mark}--\r\n".encode(), {"Content-Type": f"multipart/form-data; boundary={mark}"}


def packed(inputs: Tensors) -> Message:
    body = msgpack.packb({name: {"shape": array.shape, "data": array.tobytes()} for name, array in inputs.items()})
    return body, {"Content-Type": "application/msgpack"}


def _described(name: str, array: np.ndarray) -> dict[str, object]:
    return {"name": name, "shape": array.shape, "datatype": {"float32": "FP32", "int64": "INT64"}[array.dtype.name]}


def v2(inputs: Tensors) -> Message:
    return _json({"inputs": [_described(*pair) | {"data": pair[1].ravel().tolist()} for pair in inputs.items()]})


def v2_binary(inputs: Tensors) -> Message:
    sized = [_described(*pair) | {"parameters": {"binary_data_size": pair[1].nbytes}} for pair in inputs.items()]
    head, _ = _json({"inputs": sized})
    headers = {"Content-Type": "application/octet-stream", "Inference-Header-Content-Length": str(len(head))}
    return head + b"".join(array.tobytes() for array in inputs.values()), headers


def v2_base64(inputs: Tensors) -> Message:
    """MLServer has no binary tensors over HTTP."""
    texts = {name: base64.b64encode(_npy(array)).decode() for name, array in inputs.items()}
    listed = [{"name": name, "shape": [1, 1], "datatype": "BYTES", "data": [text]} for name, text in texts.items()]
    return _json({"inputs": listed})


def read_outputs(body: bytes) -> Tensors:
    """Flat arrays from any of the servers' answers."""
    answer = dict(np.load(io.BytesIO(body))) if body.startswith(b"PK") else json.loads(body)
    if isinstance(answer, list):
        (answer,) = answer
    if "predictions" in answer:
        (answer,) = answer["predictions"]
    answer = answer.get("outputs", answer)
    if isinstance(answer, list):
        answer = {tensor["name"]: tensor["data"] for tensor in answer}
    return {name: np.ravel(data) for name, data in answer.items()}


def check_outputs(body: bytes, expected: Tensors, tolerance: float = 1e-4) -> None:
    got = read_outputs(body)
    for name, array in expected.items():
        np.testing.assert_allclose(got[name], array.ravel(), rtol=1e-3, atol=tolerance)
