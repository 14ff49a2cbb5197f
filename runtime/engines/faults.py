"""A runtime's own exceptions, as ours."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from modelpool.runtime.core.errors import DeviceError, InvalidInputError, LoadError, ModelpoolError, TooLargeError

# Places in a runtime's source, and the folders of paths.
_NOISE = re.compile(r"In user code:|\(at \S+\)|(?:Exception from|Check .* failed at) \S+:\d+:|(?<![\w/])/(?:[^\s/]+/)+")
_FROM_A_DEVICE = re.compile(
    r"(?:CUDA|CUDNN|CUBLAS|cuDNN) (?:failure|error|out of memory)|_STATUS_[A-Z_]+|TensorRT EP|EP_FAIL"
)
_LONGEST_MESSAGE = 600


def plain(error: BaseException | str) -> str:
    return " ".join(_NOISE.sub("", str(error)).split())[:_LONGEST_MESSAGE] or type(error).__name__


def device_fault(error: Exception) -> ModelpoolError | None:
    """A GPU that fails is not the caller's fault."""
    if not _FROM_A_DEVICE.search(str(error)):
        return None
    if "out of memory" in str(error) or "ALLOC_FAILED" in str(error):
        return TooLargeError(f"the run needs more memory than the GPU has free: {plain(error)}")
    return DeviceError(f"the GPU failed: {plain(error)}")


@contextmanager
def failing_as(kind: type[ModelpoolError], context: str) -> Iterator[None]:
    try:
        yield
    except ModelpoolError:
        raise
    except MemoryError as error:
        raise TooLargeError("it needs more memory than there is") from error
    except Exception as error:
        if kind is InvalidInputError and (fault := device_fault(error)):
            raise fault from error
        raise kind(f"{context}: {plain(error)}") from error


def loading(runtime: str) -> AbstractContextManager[None]:
    return failing_as(LoadError, f"{runtime} can't load it, so it may be damaged or cut short")


def running() -> AbstractContextManager[None]:
    """No runtime tells bad values from other failures, so a failed run is the input's fault."""
    return failing_as(InvalidInputError, "the model rejected the input")
