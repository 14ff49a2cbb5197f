"""The one exception tree, and the wording that its messages share."""

import difflib
import errno
import json
from collections.abc import Iterable

NEEDS_TRUST = "needs your consent (--trust-models, or trust=True in Python)"
_TEMPORARY_ERRORS = ("EMFILE", "ENFILE", "ENOMEM", "EAGAIN", "EIO", "ESTALE", "ETIMEDOUT", "ENOSPC")
_LONGEST_QUOTE = 200
_MOST_NAMES_LISTED = 12
_ENCODER = json.JSONEncoder(ensure_ascii=False, skipkeys=True, default=str)


class ModelpoolError(Exception):
    """The base of every error that modelpool raises on purpose."""


class LoadError(ModelpoolError):
    """A model, a source or a setting can't be used."""


class InvalidInputError(ModelpoolError):
    """The caller's names, shapes or values are wrong."""


class ShapeError(InvalidInputError):
    """An input's shape is not one that the model takes."""


class NotFoundError(ModelpoolError):
    """There is no model, version, method or record by that name."""


class ConflictError(ModelpoolError):
    """The model's state or its engine doesn't allow the call."""


class ClosedError(ConflictError):
    """A Program or Predictor was used after it was closed."""


class TooLargeError(ModelpoolError):
    """The job is over a stated limit."""


class OverloadedError(ModelpoolError):
    """The queue is full. The same call may succeed later."""


class NotReadyError(ModelpoolError):
    """The model can't answer now."""


class DeadlineExceededError(ModelpoolError):
    """The deadline passed before the answer was ready."""


class EngineError(ModelpoolError):
    """The engine failed for a reason other than the caller's input."""


class TemporaryLoadError(LoadError):
    """A load failed for want of memory, file descriptors or storage. The same files may load later."""


class ChangedLoadError(LoadError):
    """A version's files changed, or moved, while it was being loaded."""


class DeviceError(EngineError):
    """A GPU failed. The process that used it may be unable to use it again."""


class HandlerFailedError(Exception):
    """The user's code failed. Its text is for the log, and not for callers."""

    def __init__(
        self, traceback: str, summary: str = "", is_for_any_input: bool = False, is_a_lookup: bool = False
    ) -> None:
        """A failed look-up may be the fault of a made-up value."""
        super().__init__(traceback, summary, is_for_any_input, is_a_lookup)
        self.is_a_lookup = is_a_lookup
        self.traceback, self.summary, self.is_for_any_input = traceback, summary or traceback, is_for_any_input

    def __str__(self) -> str:
        return self.traceback


def is_temporary(error: BaseException | None) -> bool:
    """Whether the machine was at fault, and not the model, going by the error and its causes."""
    if error is None:
        return False
    is_the_machines = isinstance(error, OSError) and errno.errorcode.get(error.errno or 0) in _TEMPORARY_ERRORS
    return is_the_machines or isinstance(error, TemporaryLoadError | MemoryError) or is_temporary(error.__cause__)


def quote(value: object) -> str:
    """A user's value as it appears in a message: on one line, short, and always valid UTF-8."""
    text = ""
    for piece in _ENCODER.iterencode(value):  # lazily, since the value may be huge or very deep
        text += piece[: _LONGEST_QUOTE + 1]
        if len(text) > _LONGEST_QUOTE:
            text = text[:_LONGEST_QUOTE] + "..."
            break
    return text.encode(errors="backslashreplace").decode()


def missing_extra(extra: str) -> str:
    return f"needs the {extra} extra: in modelpool's source folder, run pip install '.[{extra}]'"


def unknown(kind: str, name: str, known: Iterable[str]) -> str:
    """A sentence for a name that doesn't exist, with the nearest one that does."""
    by_folded = {candidate.casefold(): candidate for candidate in known}
    sentence = f"unknown {kind} {quote(name)}"
    if near := difflib.get_close_matches(name[:_LONGEST_QUOTE].casefold(), by_folded, n=1):
        return f"{sentence}; did you mean {quote(by_folded[near[0]])}?"
    if not by_folded:
        return f"{sentence}; there are none"
    listed = ", ".join(map(quote, list(by_folded.values())[:_MOST_NAMES_LISTED]))
    return f"{sentence}; expected one of {listed}{', ...' if len(by_folded) > _MOST_NAMES_LISTED else ''}"
