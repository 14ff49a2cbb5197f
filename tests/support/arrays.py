"""Seeded arrays of every element type, and a bit-for-bit comparison."""

import ml_dtypes
import numpy as np
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays


def numpy_type(dtype):
    return np.dtype({"bfloat16": ml_dtypes.bfloat16, "string": object}.get(dtype, dtype))


def matrices(dtype):
    shapes = array_shapes(min_dims=2, max_dims=2)
    if dtype == "string":
        return arrays(object, shapes, elements=st.text(st.characters(codec="utf-8", exclude_characters="\0")))
    if dtype == "bfloat16":
        return arrays(np.uint16, shapes).map(lambda bits: bits.view(ml_dtypes.bfloat16))
    return arrays(dtype, shapes)


def assert_same_bits(got, sent):
    """Any NaN may stand for a NaN."""
    assert (got.shape, got.dtype) == (sent.shape, sent.dtype)
    if sent.dtype == object:
        assert got.tolist() == sent.tolist()
        return
    with np.errstate(invalid="ignore"):
        missing = sent != sent
        assert (missing == (got != got)).all()
    assert got[~missing].tobytes() == sent[~missing].tobytes()
