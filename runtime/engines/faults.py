"""A runtime's own exceptions, as ours."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from modelpool.runtime.core.errors import (
    DeviceError,
    InvalidInputError,
    LoadError,
    ModelpoolError,
    TemporaryLoadError,
    TooLargeError,
)

# Places in a runtime's source, and the folders of paths.
_NOISE = re.compile(r"In user code:|\(at \S+\)|(?:Exception from|Check .* failed at) \S+:\d+:|(?<![\w/])/(?:[^\s/]+/)+")
_FROM_A_DEVICE = re.compile(
    r"(?:CUDA|CUDNN|CUBLAS|cuDNN) (?:failure|error|out of memory)|_STATUS_[A-Z_]+|TensorRT EP|EP_FAIL"
)
_TEMPORARY_CODES = (
    *(errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.EAGAIN),
    *(errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOSPC),
)
# Runtimes pass on the system's errors only as text.
_TEMPORARY = re.compile(
    "|".join(rf"{re.escape(os.strerror(code))}|system error number {code}\b" for code in _TEMPORARY_CODES)
    + "|bad_alloc|Failed to allocate|can't allocate memory|out of memory|ALLOC_FAILED|can't start new thread"
    + "|failed to map segment"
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


def load_error(message: str, cause: BaseException) -> LoadError:
    """A TemporaryLoadError if the cause is a lack of memory or file descriptors, or a fault of the storage."""
    return TemporaryLoadError(message) if _is_temporary(cause) else LoadError(message)


def _is_temporary(error: BaseException | None) -> bool:
    if error is None:
        return False
    if isinstance(error, MemoryError | TemporaryLoadError):
        return True
    if isinstance(error, OSError) and error.errno:
        return error.errno in _TEMPORARY_CODES
    is_in_the_text = not isinstance(error, ModelpoolError) and _TEMPORARY.search(str(error))
    return bool(is_in_the_text) or _is_temporary(error.__cause__)


@contextmanager
def failing_as(kind: type[ModelpoolError], context: str) -> Iterator[None]:
    try:
        yield
    except ModelpoolError as error:
        if kind is LoadError and not isinstance(error, TemporaryLoadError) and _is_temporary(error):
            raise TemporaryLoadError(str(error)) from error  # such as a trial run that lacked memory
        raise
    except MemoryError as error:
        shortage = TemporaryLoadError if kind is LoadError else TooLargeError
        raise shortage("it needs more memory than there is") from error
    except Exception as error:
        if kind is LoadError and _is_temporary(error):
            raise TemporaryLoadError(f"it can't be loaded now: {plain(error)}") from error
        if kind is InvalidInputError and (fault := device_fault(error)):
            raise fault from error
        raise kind(f"{context}: {plain(error)}") from error


def loading(runtime: str) -> AbstractContextManager[None]:
    return failing_as(LoadError, f"{runtime} can't load it, so it may be damaged or cut short")


def running() -> AbstractContextManager[None]:
    """No runtime tells bad values from other failures, so a failed run is the input's fault."""
    return failing_as(InvalidInputError, "the model rejected the input")
