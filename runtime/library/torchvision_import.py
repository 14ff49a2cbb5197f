"""Imports torchvision, if it is installed, even where its build is not torch's."""

from importlib import import_module
from importlib.util import find_spec


def import_torchvision() -> None:
    """Beside torch's CPU build, PyPI's can't load its kernels, and fails for want of two names. Exports use none."""
    if find_spec("torchvision") is None:
        return
    try:
        import_module("torchvision")
    except RuntimeError:
        schema = "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
        for name in ("nms", "qnms"):
            import_module("torch").library.define(f"torchvision::{name}", schema)
        import_module("torchvision")
