"""Each error's status, over HTTP and gRPC."""

from modelpool.runtime.core.errors import (
    ConflictError,
    DeadlineExceededError,
    EngineError,
    InvalidInputError,
    ModelpoolError,
    NotFoundError,
    NotReadyError,
    OverloadedError,
    TooLargeError,
)


class MethodNotAllowedError(ModelpoolError):
    """The route exists, but not for this HTTP method."""

    def __init__(self, message: str, allowed: str = "") -> None:
        super().__init__(message)
        self.allowed = allowed


class UnauthorizedError(ModelpoolError):
    """The key is missing or wrong."""


class ForbiddenError(ModelpoolError):
    """The caller may not do this."""


class UploadTimeoutError(DeadlineExceededError):
    """The body did not arrive in time."""


class UnreachableError(ModelpoolError):
    """A client got no reply from the server."""


class CallerLeftError(Exception):
    """The connection closed, so there is nobody to answer."""


STATUSES: dict[type[ModelpoolError], tuple[int, str]] = {
    InvalidInputError: (400, "invalid_input"),
    UnauthorizedError: (401, "unauthorized"),
    ForbiddenError: (403, "forbidden"),
    NotFoundError: (404, "not_found"),
    MethodNotAllowedError: (405, "method_not_allowed"),
    UploadTimeoutError: (408, "deadline_exceeded"),
    ConflictError: (409, "conflict"),
    TooLargeError: (413, "too_large"),
    OverloadedError: (429, "overloaded"),
    EngineError: (500, "internal"),
    NotReadyError: (503, "not_ready"),
    DeadlineExceededError: (504, "deadline_exceeded"),
}


def status_of(error: BaseException) -> tuple[int, str] | None:
    """None for an error that nobody meant to raise, whose text is not for clients."""
    return next((STATUSES[kind] for kind in type(error).__mro__ if kind in STATUSES), None)


def saying_that_the_session_ended(error: Exception) -> Exception:
    if isinstance(error, CallerLeftError):
        return error
    kind, what = (type(error), error) if status_of(error) else (EngineError, "the request failed, as the log explains")
    (said := kind(f"{what}; the session has ended")).__cause__ = error
    return said


GRPC_CODES = {200: "OK", 400: "INVALID_ARGUMENT", 401: "UNAUTHENTICATED", 403: "PERMISSION_DENIED", 404: "NOT_FOUND"}
GRPC_CODES |= {409: "FAILED_PRECONDITION", 413: "RESOURCE_EXHAUSTED", 429: "RESOURCE_EXHAUSTED", 499: "CANCELLED"}
GRPC_CODES |= {408: "DEADLINE_EXCEEDED", 500: "INTERNAL", 503: "UNAVAILABLE", 504: "DEADLINE_EXCEEDED"}
