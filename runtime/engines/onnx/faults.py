"""ONNX Runtime's exceptions, as ours."""

import re

from modelpool.runtime.core.errors import InvalidInputError, LoadError, ModelpoolError, TooLargeError
from modelpool.runtime.engines import faults
from modelpool.runtime.engines.onnx.divisions import is_check

# A status prefix, or a C++ file, line and function signature.
_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |\S+\.(?:cc|h|cpp):\d+ (?:[^\n(]*\([^\n]*?\)(?: const)? |\w+ )?"
)
_LOAD_PREFIX = re.compile(r"Load model from .*? failed: ?")


def plain(error: Exception) -> str:
    if is_check(str(error)) and "out of data bounds" in str(error):
        return "an integer division overflows, since it divides the smallest integer by -1"
    return " ".join(_NOISE.sub("", _LOAD_PREFIX.sub("", str(error))).split())


def load_error(error: Exception) -> LoadError:
    if isinstance(error, ModelpoolError):
        return faults.load_error(str(error), error)
    message = f"ONNX Runtime can't load it: {plain(error)}"
    if "locale" in message:
        message += " (the model's text operators need the en_US.UTF-8 locale: install it on this system)"
    return faults.load_error(message, error)


def run_error(error: Exception) -> ModelpoolError:
    """Kernels use the same status for bad values as for anything else, so a failed run is the input's fault."""
    if isinstance(error, ModelpoolError):
        return error
    if fault := faults.device_fault(error):
        return fault
    message = plain(error)
    if isinstance(error, MemoryError) or "Failed to allocate" in message or "bad_alloc" in message:
        return TooLargeError(f"the run needs more memory than there is: {message}")
    return InvalidInputError(f"the model rejected the input: {message}")
