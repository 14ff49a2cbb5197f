"""Load a model once and run it from many threads, with no server."""

from modelpool.runtime.errors import (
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
from modelpool.runtime.handles import InputHandle, OutputHandle
from modelpool.runtime.library import load
from modelpool.runtime.predictor import Predictor
from modelpool.runtime.program import Program
from modelpool.runtime.specs import MethodSpec, TensorSpec
from modelpool.runtime.tracing import Operator, Stage, Trace, Tracer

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
