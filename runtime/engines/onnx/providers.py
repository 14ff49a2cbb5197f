"""ONNX Runtime's execution providers."""

from collections.abc import Sequence

import onnxruntime as ort

from modelpool.runtime.errors import LoadError, quote

CPU = "CPUExecutionProvider"
_UNITS = {"cuda": "gpu", "tensorrt": "gpu", "acl": "cpu"}
_EXACT = {"cuda": {"use_tf32": "0"}}  # it would lower the precision unasked


def short_name(provider: str) -> str:
    return provider.lower().removesuffix("executionprovider")


def compute_unit(provider: str) -> str:
    return _UNITS.get(short_name(provider), short_name(provider))


def only_cpu(asked: Sequence[str]) -> bool:
    return all(short_name(provider) == "cpu" for provider in asked)


def resolve(asked: Sequence[str]) -> dict[str, dict[str, str]]:
    """Full names with their options. The CPU comes last, for the operators that no other has."""
    present = {short_name(provider): provider for provider in ort.get_available_providers()}
    names = [*map(short_name, asked), "cpu"]
    for name in names:
        if name not in present:
            raise LoadError(f"this build of ONNX Runtime has no provider {quote(name)}, only {quote(list(present))}")
    return {present[name]: _EXACT.get(name, {}) for name in names}
