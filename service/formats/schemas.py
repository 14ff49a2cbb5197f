"""The JSON that the routes take and give. Tensor elements never pass through these models."""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from modelpool.runtime.core.tracing import Operator
from modelpool.runtime.releases.training_records import Epoch, Progress, Report, TrainingOptions, TrainingRecord

State = Literal["loading", "ready", "unloading", "unloaded", "failed"]


class Record(BaseModel):
    model_config = ConfigDict(from_attributes=True)


class Error(Record):
    error: str
    code: str


class Health(Record):
    status: str


class PredictRequest(Record):
    model_config = ConfigDict(extra="forbid")

    model: str | None = Field(None, description="May be left out when one model is served, or one is the default.")
    version: str | int | None = None
    method: str | None = None
    session: str | None = Field(None, description="The id of the session whose state it runs with.")
    inputs: Any = Field(None, description="Nested arrays by input name, or the bare array of a model's only input.")
    instances: list[Any] | None = Field(None, description="In place of `inputs`: rows, as arrays or as objects.")
    dataframe_records: list[dict[str, Any]] | None = Field(None, description="A table, as a list of objects.")
    dataframe_split: dict[str, Any] | None = Field(None, description="A table, as its `columns` and its rows' `data`.")
    keep: list[str] | None = Field(None, description="A table's columns to give back, such as an id.")
    extra_columns: Literal["keep", "ignore"] | None = Field(None, description="By default they are an error.")
    outputs: list[str] | None = Field(None, description="The outputs to return. Default: all.")
    timeout: float | None = Field(None, gt=0, description="Seconds, up to the model's own timeout.")
    trace: bool = Field(False, description="Time each operator, and add `trace_id` to the reply.")
    truncate: bool | None = Field(None, description="Whether a text over the model's length is cut, or refused.")


class PredictReply(Record):
    model: str
    version: str
    outputs: dict[str, Any] | list[dict[str, Any]] = Field(description="A list, for a handler that yields.")
    trace_id: str | None = None
    truncated: list[int] | None = Field(None, description="The rows whose text was cut, if any was.")
    unseen: dict[str, int] | None = Field(
        None, description="By column, how many rows have a category new to the model."
    )
    members: dict[str, str] | None = Field(None, description="For a pipeline, the version of each model that it used.")


class OpenedSession(Record):
    session: str
    version: str


class ModelStatus(Record):
    name: str
    version: str | None
    state: State
    engine: str | None
    error: str | None
    candidate: bool = Field(False, description="Whether it answers only requests that name its version.")
    warning: str | None = Field(None, description="Inputs that have changed, or a file that is not served.")
    progress: str | None = Field(None, description="While its environment is being installed, the latest step.")


class ModelList(Record):
    models: list[ModelStatus]


class Tensor(Record):
    name: str
    dtype: str
    shape: list[int] | None = Field(description="-1 is an axis of any size; null means that the rank is unknown.")
    axes: list[str | None] | None
    kind: str = Field(description="tensor, sequence, map, json, or records: an object for each row.")
    optional: bool
    max_shape: list[int] | None = Field(description="The largest size of each axis, or -1 where there is no bound.")
    constant: bool | int | float | str | None = Field(description="The only value of a scalar that the export fixed.")
    classes: list[int | str] | None = Field(description="For a classifier's records, the order of the columns.")
    nullable: bool = Field(False, description="For a table's column: whether null is a missing value.")
    unused: bool = Field(False, description="For a column that the model drops.")
    columns: list[str] | None = Field(None, description="For an input of [rows, features], the features' names.")
    stored_type: str | None = Field(None, description="A column's type in the model, if that is not `dtype`.")
    categories: list[Any] | None = Field(None, description="Those that a column has, if there are up to 1,000.")


class Method(Record):
    inputs: list[Tensor]
    outputs: list[Tensor]
    planned_bytes: int | None
    streams: bool = Field(False, description="Whether it can send its results as they come.")
    keeps_state: bool = Field(False, description="Whether a request needs a session.")


class PoolInfo(Record):
    """The defaults are a pipeline's, which has no pool of its own."""

    clones: int = 0
    threads: int = 0
    shared_weights: bool = False
    isolated: bool = Field(False, description="Whether the clones are worker processes.")
    batching: bool = False
    batching_reason: str
    threads_when_idle: int = Field(1, description="The threads that a lone request gets while their CPUs are idle.")
    padding_reason: str | None = Field(None, description="Whether texts of unequal length share a run, and why.")
    inline: bool = Field(False, description="Whether small requests run on the event loop.")
    cost_ms: float | None = Field(None, description="One run on the sample input.")
    sessions: int = Field(0, description="How many are open on this version.")
    queued: int
    runs: int
    largest_batch: int = Field(description="The most requests that one run has served.")


class Accuracy(Record):
    tolerance: float
    live_error: float | None = Field(description="Against the exact model, over the latest checks.")
    checks: int = Field(description="How many live requests that covers, up to 100.")


class LoadInfo(Record):
    verification: str = "minimal"
    precision: str = Field("float32", description="float32 means that the model runs as its file says.")
    tuning: str | None = Field(None, description="Whether the choice of `modelpool tune` is in use, if there is one.")
    accuracy: Accuracy | None = Field(None, description="For a model that was tuned to int8.")
    phases_ms: dict[str, float] = {}


class EnvironmentInfo(Record):
    python: str
    packages: dict[str, str] = Field(description="Each one's version.")
    origin: str = Field(alias="from", description="The file that asked for it.")


class MemoryInfo(Record):
    weights_bytes: int = Field(description="The size of the model's files.")
    scratch_bytes: int | None = Field(description="What the engine holds between runs. ONNX models share theirs.")
    resident_bytes: int = Field(description="The whole server's memory, as PSS.")


class Decision(Record):
    value: Any
    source: str = Field(description="The file that says so, the settings file, or the default.")


class PipelineStep(Record):
    name: str
    model: str
    version: str | None
    method: str
    inputs: dict[str, str] = Field(description="The pipeline's name for each of the step's own.")
    outputs: dict[str, str]
    after: list[str] = Field(description="The steps that it waits for.")


class Metadata(Record):
    name: str
    version: str
    versions: list[str]
    state: State
    engine: str
    inputs: list[Tensor]
    outputs: list[Tensor]
    streams: bool = False
    keeps_state: bool = False
    methods: dict[str, Method]
    pool: PoolInfo
    load: LoadInfo
    environment: EnvironmentInfo | None = Field(None, description="Null if it runs in the server's own.")
    memory: MemoryInfo
    properties: dict[str, str]
    warning: str | None = None
    handler: list[str] | None = Field(None, description="The functions of its handler.")
    steps: list[PipelineStep] | None = None
    task: str | None = None
    decided: dict[str, Decision] = Field({}, description="How the task is run, and which file says so.")
    task_refusal: str | None = Field(None, description="Why the task that its files describe can't be run.")


class Plan(Record):
    operators: list[Operator]


class TraceSummary(Record):
    id: str
    model: str
    version: str
    method: str
    started_at: datetime
    duration_us: float
    operator_count: int
    costliest_operator: str | None


class TraceList(Record):
    traces: list[TraceSummary]


class Job(Record):
    id: str
    model: str
    parent: str = Field(description="The version that training starts from.")
    state: Literal["running", "succeeded", "failed", "cancelled"] = "running"
    started_at: datetime
    settings: TrainingOptions
    progress: Progress
    epochs: list[Epoch] = []
    version: str | None = Field(None, description="The candidate, once the job has succeeded.")
    report: Report | None = None
    error: str | None = None


class JobList(Record):
    jobs: list[Job]


class Candidate(Record):
    version: str
    training: TrainingRecord | None
    changes: list[str] = Field([], description="How its inputs, outputs, classes or labels differ from the default's.")
    needs_force: bool = Field(False, description="Whether those changes would break the default's callers.")
    error: str | None = Field(None, description="Why it can't be compared.")


class CandidateList(Record):
    candidates: list[Candidate]
    refusal: str | None = Field(
        None, description="Why the model can't be fine-tuned, if its format or place shows that."
    )


class Pushed(Record):
    name: str
    version: str
    candidate: bool = Field(description="False for a new model's first version, which is served at once.")


class OutputDifference(Record):
    differed: int = Field(description="The requests in which it differed by more than rounding.")
    largest_difference: float | None
    mean_difference: float | None
    labels: int | None = Field(description="Its whole numbers or texts; or, for rows of scores, the rows.")
    labels_changed: int | None
    least_cosine: float | None
    mean_cosine: float | None


class Compared(Record):
    compared: int
    differed: int
    failed: int = Field(description="The requests that the default answered, and this version couldn't.")
    outputs: dict[str, OutputDifference]
    worst: list[str] = Field(description="The ids of the requests that differed most.")
    error: str | None = None


class VersionOnTrial(Compared):
    version: int
    mode: Literal["shadow", "canary"]
    share: float
    state: Literal["running", "loading", "failed", "unloaded"] = Field("running", description="That of the version.")
    skipped: int = Field(description="The requests that it was picked for while there was no capacity to spare.")
    answered: int = Field(description="As a canary.")
    default_failed: int
    latency_ms: dict[str, dict[str, float]] = Field(description="p50 and p99 of each side's latest runs.")


class Release(Record):
    default: str | None
    trial: VersionOnTrial | None
    candidates: list[str]
    others: list[str] = Field([], description="The released versions that are not the default.")
    withdrawn: list[str] = []
    refusal: str | None = Field(None, description="Why no version can be pushed to this model.")
