"""One model's options, from the server's flags and the model's settings file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import tomlkit
from pydantic import BaseModel, BeforeValidator, ByteSize, ConfigDict, Field, ValidationError
from tomlkit.exceptions import TOMLKitError

from modelpool.runtime.core.errors import LoadError, quote, unknown


def _word(value: Any) -> Any:
    if isinstance(value, bool):
        return "on" if value else "off"
    return value.strip().lower() if isinstance(value, str) else value


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def _list(value: Any) -> Any:
    texts = [value] if isinstance(value, str) else value
    if not isinstance(texts, list | tuple) or not all(isinstance(text, str) for text in texts):
        return value
    return [part.strip() for text in texts for part in text.split(",") if part.strip()]


def _pairs(value: Any) -> Any:
    return tuple(value.items()) if isinstance(value, dict) else value


def _precision(value: Any) -> Any:
    word = _word(value)
    return {"f32": "float32", "fp32": "float32", "bf16": "bfloat16"}.get(str(word), word)


CommaList = BeforeValidator(_list)
AnyCase = BeforeValidator(_word)
Count = Annotated[int, Field(ge=1), BeforeValidator(_not_boolean)]
Seconds = Annotated[float, Field(ge=0, le=1e7), BeforeValidator(_not_boolean)]
Batching = Annotated[Literal["auto", "on", "off"], AnyCase]
Precision = Annotated[Literal["float32", "bfloat16", "int8"], BeforeValidator(_precision)]
TUNABLE = ("engine", "precision", "clones", "threads", "batching")
MAX_OVERLAPPING_CALLS = 1024
"""In one of a handler's workers."""
_LIVE = (
    "timeout",
    "max_queue",
    "version",
    "keep_versions",
    "trial",
    "max_sessions",
    "session_idle",
    "max_session_bytes",
)


class PoolOptions(BaseModel):
    """What a flag sets for every model, and a settings file for one."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    clones: Count | None = Field(None, description="Runs of one model at a time. Default: from its measured cost.")
    threads: Count | None = Field(None, description="Threads for one run. Default: from the model's measured cost.")
    batching: Batching = Field("auto", description="auto, on or off: whether waiting requests run together.")
    max_batch: Count = Field(64, description="The most rows in a batch of several requests.")
    max_queue: Count = Field(1024, description="The most requests that may wait for one model.")
    timeout: Seconds = Field(60, gt=0, description="Seconds that a request may wait and run.")
    verification: Annotated[Literal["minimal", "full"], AnyCase] = Field(
        "minimal", description="minimal or full: how thoroughly a model file is checked."
    )
    isolate: bool = Field(False, description="Run in worker processes, even on an engine that needs none.")
    providers: Annotated[tuple[str, ...], CommaList] = Field(
        (), description="ONNX Runtime's providers, best first, such as tensorrt,cuda. Default: the CPU."
    )


class Tuned(BaseModel):
    """What `modelpool tune` chose, and the model and CPUs that it holds for."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    engine: str | None = None
    precision: Precision | None = None
    clones: Count | None = None
    threads: Count | None = None
    batching: Batching | None = None
    error: float = 0
    model: str
    cpu: str
    cpus: Count


class ExperimentSettings(BaseModel):
    """A version that is being tried on live requests."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    version: Annotated[int, Field(ge=0), BeforeValidator(_not_boolean)]
    mode: Annotated[Literal["shadow", "canary"], AnyCase]
    share: Annotated[float, Field(ge=0, le=1), BeforeValidator(_not_boolean)]


class TaskSettings(BaseModel):
    """What a text or image model's own files don't say."""

    model_config = ConfigDict(frozen=True)

    task: Annotated[str, AnyCase] | None = None
    pooling: Annotated[Literal["mean", "cls", "max", "lasttoken", "mean_sqrt_len_tokens", "pooler"], AnyCase] | None = (
        None
    )
    normalize: bool | None = None
    max_tokens: Count | None = None
    truncate: bool | None = None
    prompt: str | None = None

    def asks_for_a_task(self) -> bool:
        return any(getattr(self, name) is not None for name in TaskSettings.model_fields)


class ModelSettings(TaskSettings, PoolOptions):
    """A model's settings file. A field that `LoadOptions` has too reaches the engine."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    engine: Annotated[str, AnyCase] | None = None
    device: Annotated[Literal["cpu", "cuda"], AnyCase] = "cpu"
    precision: Precision = "float32"
    tuned: Tuned | None = None
    version: Annotated[int, Field(ge=0), BeforeValidator(_not_boolean)] | None = None
    keep_versions: Count = 1
    trial: ExperimentSettings | None = None
    concurrency: Count = Field(1, le=MAX_OVERLAPPING_CALLS)
    state: Annotated[tuple[tuple[str, str], ...], BeforeValidator(_pairs)] = ()
    max_sessions: Count = 1024
    session_idle: Seconds = Field(300, gt=0)
    max_session_bytes: Annotated[ByteSize, BeforeValidator(_not_boolean)] = ByteSize(2**30)
    columns: tuple[str, ...] = ()
    column_types: Annotated[tuple[tuple[str, Annotated[str, AnyCase]], ...], BeforeValidator(_pairs)] = ()

    def for_loading(self) -> "ModelSettings":
        """Without those that take effect with no reload."""
        return self.model_copy(update={name: ModelSettings.model_fields[name].default for name in _LIVE})


def read_settings(path: Path | None, defaults: PoolOptions, arguments: Mapping[str, Any] = {}) -> ModelSettings:
    """The arguments, over the file's settings, over the defaults."""
    written = read_toml(path) if path else {}
    if isinstance(tuned := written.get("tuned"), dict):  # the user's own choices win
        written["tuned"] = {key: value for key, value in tuned.items() if key not in (*written, *arguments)}
    try:
        return ModelSettings.model_validate(
            {**defaults.model_dump(include={*PoolOptions.model_fields}), **written, **arguments}
        )
    except ValidationError as error:
        is_the_files = path and error.errors()[0]["loc"][0] not in arguments
        raise LoadError(
            f"{f'{path.name}: ' if path and is_the_files else ''}{explain(error, ModelSettings)}"
        ) from error


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return respell(parse_toml(path.read_bytes()).unwrap())
    except LoadError as error:
        raise LoadError(f"{path.name}: {error}") from error.__cause__
    except OSError as error:
        raise LoadError(f"{path.name}: {error.strerror}") from error


def parse_toml(content: bytes) -> tomlkit.TOMLDocument:
    try:
        text = content.decode("utf-8-sig").replace("\r\n", "\n")
        return tomlkit.parse(text if text[-1:] in ("", "\n") else f"{text}\n")
    except UnicodeDecodeError as error:
        raise LoadError("not UTF-8 text; save it as UTF-8") from error
    except TOMLKitError as error:
        raise LoadError(f"not valid TOML: {error}") from error


def respell(written: dict[str, Any]) -> dict[str, Any]:
    """Keys may be spelt as their flags are."""
    settings = {key.lower().replace("-", "_"): value for key, value in written.items()}
    if len(settings) < len(written):
        raise LoadError("a key is given twice, in different spellings")
    return settings


def explain(error: ValidationError, kind: type[BaseModel], noun: str = "setting") -> str:
    """The first problem, as one sentence."""
    problem = error.errors()[0]
    message = problem["msg"].removeprefix("Value error, ")
    if not problem["loc"]:
        return message
    name = ".".join(part for part in problem["loc"] if isinstance(part, str))
    if problem["type"] == "extra_forbidden":
        return unknown(noun, name, kind.model_fields)
    return f"{noun} {quote(name)}: {message[:1].lower()}{message[1:]}, got {quote(problem['input'])}"
