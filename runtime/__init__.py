"""Load a model once and run it from many threads, with no server."""

from modelpool.runtime.core.errors import (
    ClosedError,
    ConflictError,
    DeadlineExceededError,
    EngineError,
    InvalidInputError,
    LoadError,
    ModelpoolError,
    NotFoundError,
    NotReadyError,
    OverloadedError,
    TooLargeError,
)
from modelpool.runtime.core.specs import MethodSpec, TensorSpec
from modelpool.runtime.core.tracing import Operator, Stage, Trace, Tracer
from modelpool.runtime.library.handles import InputHandle, OutputHandle
from modelpool.runtime.library.load import load
from modelpool.runtime.library.predictor import Predictor
from modelpool.runtime.library.program import Program

__all__ = [
    "ClosedError",
    "ConflictError",
    "DeadlineExceededError",
    "EngineError",
    "InputHandle",
    "InvalidInputError",
    "LoadError",
    "MethodSpec",
    "ModelpoolError",
    "NotFoundError",
    "NotReadyError",
    "Operator",
    "OutputHandle",
    "OverloadedError",
    "Predictor",
    "Program",
    "Stage",
    "TensorSpec",
    "TooLargeError",
    "Trace",
    "Tracer",
    "load",
]
