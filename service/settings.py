"""The server's settings. Each is a `serve` flag and a MODELPOOL_ variable."""

from pathlib import Path
from typing import Annotated, Any

from platformdirs import user_cache_path
from pydantic import ByteSize, Field, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from modelpool.runtime.cache import DEFAULT_CACHE_BYTES
from modelpool.runtime.errors import LoadError
from modelpool.runtime.options import Count, PoolOptions, Seconds, explain

Size = Annotated[ByteSize, Field(gt=0)]


class Settings(BaseSettings, PoolOptions):
    """Arguments win over the environment."""

    model_config = SettingsConfigDict(env_prefix="MODELPOOL_", env_ignore_empty=True, extra="forbid", frozen=True)

    host: str = Field("127.0.0.1", description="The address to listen on.")
    port: int = Field(8000, ge=0, le=65535, description="The port to listen on; 0 picks a free one.")
    default_model: str | None = Field(None, description="The model for requests that name none.")
    strict_readiness: bool = Field(False, description="Be unready while any model has failed.")
    cpus: Count | None = Field(None, description="Threads that may run at once, over all models. Default: all allowed.")
    max_body: Size = Field(ByteSize(64 * 2**20), description="The largest request body, such as 64MiB.")
    max_scratch: Size | None = Field(None, ge=2**24, description="A cap on the scratch memory of all runs together.")
    idle_shrink: Seconds = Field(30, description="Seconds that a model is idle before it is shrunk; 0 for never.")
    cache_dir: Path = Field(
        default_factory=lambda: user_cache_path("modelpool"),
        description="Where optimised models are kept. Default: the user's cache folder.",
    )
    cache_size: ByteSize = Field(ByteSize(DEFAULT_CACHE_BYTES), description="The load cache's bound; 0 turns it off.")
    trace_sample: float = Field(0, ge=0, le=1, description="The share of requests to trace, from 0 to 1.")
    max_traces: Count = Field(256, description="The most traces that are kept.")
    max_trace_bytes: Size = Field(ByteSize(32 * 2**20), description="The most that the kept traces may take.")


def read_settings(**given: Any) -> Settings:
    try:
        return Settings(**given)
    except ValidationError as error:
        raise LoadError(explain(error, Settings)) from error
