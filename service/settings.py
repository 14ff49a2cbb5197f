"""The server's settings. Each is a `serve` flag and a MODELPOOL_ variable."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, ByteSize, Field, FilePath, SecretStr, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from modelpool.runtime.core.errors import LoadError
from modelpool.runtime.core.settings import AnyCase, CommaList, Count, PoolOptions, Seconds, explain
from modelpool.runtime.engines.contract import LoadOptions
from modelpool.runtime.system.cache import (
    DEFAULT_CACHE_BYTES,
    ENVIRONMENTS,
    Cache,
    EnvironmentCache,
    users_cache_folder,
)
from modelpool.runtime.system.cgroup import memory_limit


def _check_origin(origin: str) -> str:
    if not re.fullmatch(r"\*|[\w+.-]+://[^/*\s]+/?", origin):
        raise ValueError("expected * or an origin such as https://app.example.com")
    return origin


def _not_a_service_link(port: Any) -> Any:
    """Kubernetes sets MODELPOOL_PORT=tcp://... in every pod beside a Service named modelpool."""
    return DEFAULT_PORT if isinstance(port, str) and port.startswith("tcp://") else port


def _room_for_bodies() -> ByteSize:
    return ByteSize(min(512 * 2**20, (memory_limit() or 2**60) // 8))


DEFAULT_PORT = 8000
Size = Annotated[ByteSize, Field(gt=0)]
Origin = Annotated[str, AfterValidator(_check_origin)]


class Settings(BaseSettings, PoolOptions):
    """Arguments win over the environment."""

    model_config = SettingsConfigDict(
        env_prefix="MODELPOOL_", env_ignore_empty=True, enable_decoding=False, extra="forbid", frozen=True
    )

    host: str = Field("127.0.0.1", description="The address to listen on.")
    port: Annotated[int, BeforeValidator(_not_a_service_link)] = Field(
        DEFAULT_PORT, ge=0, le=65535, description="The port to listen on; 0 picks a free one."
    )
    grpc_port: int | None = Field(None, ge=0, le=65535, description="A port to serve gRPC on. Default: none.")
    default_source: str | None = Field(None, description="What to serve with no SOURCE. Default: the demo model.")
    default_model: str | None = Field(None, description="The model for requests that name none.")
    trust_models: bool = Field(False, description="Run models' code: pickles, handlers, .pt2 and installs.")
    strict_readiness: bool = Field(False, description="Be unready while any model has failed.")
    cpus: Count | None = Field(None, description="Threads that may run at once, over all models. Default: all allowed.")
    max_body: Size = Field(ByteSize(64 * 2**20), description="The largest request body, such as 64MiB.")
    max_queue_bytes: Size = Field(
        default_factory=_room_for_bodies,
        description="The most that bodies and replies in hand take. Default: 512MiB, or an eighth of the memory limit.",
    )
    max_training_data: Size = Field(ByteSize(2**30), description="The largest body of training data.")
    max_push: Size = Field(ByteSize(16 * 2**30), description="The largest pushed version, as sent and once unpacked.")
    upload_timeout: Seconds = Field(60, gt=0, description="Seconds for a body to arrive, or a reply to be read.")
    keep_alive: Seconds = Field(75, gt=0, description="Seconds that an idle connection stays open.")
    poll_interval: Seconds = Field(1, description="Seconds between looks at the served files; 0 for never.")
    shutdown_grace: Seconds = Field(5, description="Seconds to keep serving after SIGTERM, while unready.")
    memory_budget: Size | None = Field(None, description="The most that loaded models' files may total.")
    max_scratch: Size | None = Field(None, ge=2**24, description="A cap on the scratch memory of all runs together.")
    idle_shrink: Seconds = Field(30, description="Seconds that a model is idle before it is shrunk; 0 for never.")
    cache_dir: Path = Field(
        default_factory=users_cache_folder,
        description="Where optimised models are kept. Default: the user's cache folder.",
    )
    cache_size: ByteSize = Field(ByteSize(DEFAULT_CACHE_BYTES), description="The load cache's bound; 0 turns it off.")
    environments_dir: Path | None = Field(
        None, description="Where models' own environments are kept. Default: environments, in --cache-dir."
    )
    trace_sample: float = Field(0, ge=0, le=1, description="The share of requests to trace, from 0 to 1.")
    max_traces: Count = Field(256, description="The most traces that are kept.")
    max_trace_bytes: Size = Field(ByteSize(32 * 2**20), description="The most that the kept traces may take.")
    api_key: SecretStr | None = Field(None, description="The key for all but the health routes and static pages.")
    api_key_file: Path | None = Field(None, description="A file of API keys, one on each line.")
    admin_key: SecretStr | None = Field(None, description="The key for admin routes. Default: made at start.")
    admin_key_file: Path | None = Field(None, description="A file of admin keys, one on each line.")
    allow_origin: Annotated[tuple[Origin, ...], CommaList] = Field(
        (), description="A web origin, such as https://app.example.com, whose pages may call the server. Repeatable."
    )
    ssl_certfile: FilePath | None = Field(None, description="A PEM certificate chain, to serve HTTPS.")
    ssl_keyfile: FilePath | None = Field(None, description="Its private key, if that is in a file of its own.")
    log_format: Annotated[Literal["text", "json"], AnyCase] = Field("text", description="text or json.")
    log_level: Annotated[Literal["debug", "info", "warning", "error"], AnyCase] = Field(
        "info", description="debug, info, warning or error."
    )
    access_log: bool = Field(False, description="Log every request.")
    payload_log: Path | None = Field(None, description="A folder to keep requests and replies in, as JSON Lines.")
    payload_sample: float = Field(1, ge=0, le=1, description="The share of requests for the payload log.")
    payload_log_size: Size = Field(ByteSize(2**30), description="The most that the payload log's files take.")


def load_options(settings: Settings) -> LoadOptions:
    """Its sizes are plain integers, since workers get it and may have no pydantic."""
    folder, bound = settings.cache_dir.expanduser().absolute(), int(settings.cache_size)
    environments = (settings.environments_dir or folder / ENVIRONMENTS).expanduser().absolute()
    return LoadOptions(
        cache=Cache(folder, bound) if bound else None,
        environments=EnvironmentCache(environments, bound),
        max_scratch=settings.max_scratch and int(settings.max_scratch),
        trust=settings.trust_models,
    )


def read_settings(**given: Any) -> Settings:
    try:
        return Settings(**given)
    except ValidationError as error:
        raise LoadError(explain(error, Settings)) from error
