"""What a training run is asked, and what it reports. A server reads these without importing the training code."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from modelpool.runtime.core.errors import ConflictError
from modelpool.runtime.core.settings import AnyCase, Count

_LEARNERS = {"onnxruntime": "onnx_learner", "onert": "circle_learner"}


def learner_for(engine: str) -> str:
    """The module that trains an engine's files."""
    if engine not in _LEARNERS:
        raise ConflictError(f"only ONNX, circle and TFLite models can be trained, and this one runs on {engine}")
    return _LEARNERS[engine]


class TrainingOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    layers: Count = Field(1, description="How many of the last dense layers to train.")
    output: str | None = Field(None, description="The output to train, if several can be.")
    optimizer: Annotated[Literal["adam", "sgd"], AnyCase] = Field("adam", description="adam or sgd.")
    learning_rate: float = Field(0.003, gt=0, description="The optimizer's step size.")
    batch_size: Count = Field(32, description="Rows in each step.")
    epochs: Count = Field(20, le=10_000, description="The most passes over the training rows.")
    validation: float = Field(0.2, gt=0, lt=1, description="The share of rows that is held out.")
    patience: Count = Field(5, description="Stop when this many epochs lower the held-out loss by under 1%.")
    seed: int = Field(0, ge=0, lt=2**63, description="Decides the held-out rows and the order of the others.")


class Scores(BaseModel):
    """On the held-out rows."""

    loss: float
    accuracy: float | None


class Epoch(BaseModel):
    number: int
    training_loss: float
    held_out_loss: float
    held_out_accuracy: float | None


class Progress(BaseModel):
    phase: Literal["features", "training"]
    done: int = Field(description="Rows while the frozen layers run, and then epochs.")
    total: int


class Report(BaseModel):
    loss: Literal["cross_entropy", "squared_error"]
    training_rows: int
    held_out_rows: int
    before: Scores
    after: Scores
    best_epoch: int = Field(description="The epoch whose weights are kept. 0 means that none beat the original's.")
    epochs: list[Epoch]


class TrainingRecord(BaseModel):
    """A trained version's `training.json`."""

    format: Literal[1] = 1
    parent: str = Field(description="The version that it was trained from.")
    finished_at: datetime
    settings: TrainingOptions
    report: Report
