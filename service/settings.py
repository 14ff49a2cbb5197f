"""The server's settings. Each is a `serve` flag and a MODELPOOL_ variable."""

from typing import Annotated, Any

from pydantic import ByteSize, Field, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from modelpool.runtime.errors import LoadError
from modelpool.runtime.options import Count, PoolOptions, explain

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


def read_settings(**given: Any) -> Settings:
    try:
        return Settings(**given)
    except ValidationError as error:
        raise LoadError(explain(error, Settings)) from error
