"""ONNX Runtime's execution providers."""

import logging
import os
from collections.abc import Sequence
from importlib.metadata import distributions

import onnxruntime as ort

from modelpool.runtime.core.errors import LoadError, quote
from modelpool.runtime.engines.contract import LoadOptions

logger = logging.getLogger(__name__)

CPU = "CPUExecutionProvider"
_UNITS = {"cuda": "gpu", "tensorrt": "gpu", "acl": "cpu"}
_EXACT = {"cuda": {"use_tf32": "0"}}  # it would lower the precision unasked


def short_name(provider: str) -> str:
    return provider.lower().removesuffix("executionprovider")


def compute_unit(provider: str) -> str:
    return _UNITS.get(short_name(provider), short_name(provider))


def only_cpu(asked: Sequence[str]) -> bool:
    return all(short_name(provider) == "cpu" for provider in asked)


def prepare(options: LoadOptions) -> None:
    """Before a session opens. Raises for a provider that this build lacks."""
    resolve(options.providers)
    if "gpu" in map(compute_unit, options.providers):
        # TensorRT's provider has no option for TF32, but NVIDIA's libraries all read this.
        os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
        ort.preload_dlls()  # finds the CUDA and cuDNN that pip has installed
        if options.max_scratch is not None:
            logger.warning("--max-scratch caps the host's memory, and not the GPU's")


def resolve(asked: Sequence[str]) -> dict[str, dict[str, str]]:
    """Full names with their options. The CPU comes last, for the operators that no other has."""
    present = {short_name(provider): provider for provider in ort.get_available_providers()}
    names = [*map(short_name, asked), "cpu"]
    for name in names:
        if name not in present:
            lack = f"this build of ONNX Runtime has no provider {quote(name)}, only {quote(list(present))}"
            raise LoadError(lack + _advice(name))
    return {present[name]: _EXACT.get(name, {}) for name in names}


def _advice(provider: str) -> str:
    if compute_unit(provider) != "gpu":
        return ""
    both = all(any(distributions(name=build)) for build in ("onnxruntime", "onnxruntime-gpu"))
    clash = "onnxruntime and onnxruntime-gpu are both installed, and have overwritten each other; " if both else ""
    return f"; {clash}in modelpool's source folder, run scripts/use-gpu"
