"""Arrays to torch's values and back, for the two engines that take them."""

from typing import Any

import numpy as np
import torch

from modelpool.runtime.core.errors import quote
from modelpool.runtime.core.specs import Array, TensorSpec, numpy_dtype

SCALAR_TYPES = {bool: "bool", int: "int64", float: "float64", str: "string"}


def to_tensor(array: Array) -> Any:
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_scalar(spec: TensorSpec, array: Array) -> Any:
    if spec.constant is not None and array.item() != spec.constant:
        raise spec.invalid(f"the model was exported for the value {quote(spec.constant)}, got {quote(array.item())}")
    return array.item()


def to_array(spec: TensorSpec, value: Any) -> Array:
    if not isinstance(value, torch.Tensor):
        return np.array(value, spec.numpy_dtype)
    tensor = value.detach().cpu().contiguous()
    bits = tensor.dtype == torch.bfloat16
    array: Array = tensor.view(torch.int16).numpy().view(numpy_dtype("bfloat16")) if bits else tensor.numpy()
    return array
