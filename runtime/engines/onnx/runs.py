"""One run of a session, with results that the caller owns."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnxruntime as ort

from modelpool.runtime.core.specs import Values, numpy_dtype

_ONNX_BFLOAT16 = 16
_LARGEST_COPIED = 64 * 2**20


def run_plainly(session: Any, inputs: Values, outputs: Sequence[str], options: Any) -> Values:
    results = dict(zip(outputs, session.run(outputs, inputs, options)))  # noqa: B905 - equal lengths, and a hot path
    # A result left in the arena would keep its whole region from being freed. A huge one fills a region anyway.
    for name, result in results.items():
        if type(result) is np.ndarray and result.nbytes <= _LARGEST_COPIED:
            results[name] = result.copy()
        elif type(result) is list and result and type(result[0]) is np.ndarray:
            results[name] = [item.copy() for item in result]
    return results


def run_with_bfloat16(session: Any, inputs: Values, outputs: Sequence[str], options: Any) -> Values:
    """The Python binding converts no bfloat16 arrays, so they cross as raw bits."""
    bfloat16 = numpy_dtype("bfloat16")
    feed = {
        name: ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), _ONNX_BFLOAT16)
        if array.dtype == bfloat16
        else ort.OrtValue.ortvalue_from_numpy(array)
        for name, array in inputs.items()
    }
    results = {}
    for name, value in zip(outputs, session.run_with_ort_values(outputs, feed, options), strict=True):
        if value.element_type() == _ONNX_BFLOAT16:
            results[name] = np.empty(value.shape(), bfloat16)
            ctypes.memmove(results[name].ctypes.data, value.data_ptr(), results[name].nbytes)
        else:
            results[name] = value.numpy().copy()
    return results
