"""The Python client, with a method for each of the server's routes."""

import math
import random
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, Self, TypeVar
from urllib.parse import quote as percent_encode
from urllib.parse import unquote

import httpx
import numpy as np
from pydantic import TypeAdapter, ValidationError

from modelpool.runtime.core.errors import DeadlineExceededError, InvalidInputError, ModelpoolError, NotFoundError, quote
from modelpool.runtime.core.npy import read_npz, write_npz
from modelpool.runtime.core.specs import Array
from modelpool.runtime.core.tracing import Operator, Trace
from modelpool.runtime.system.memory import Shrinkage
from modelpool.service.access.key_file import is_loopback
from modelpool.service.client.auth import LocalAdminKey
from modelpool.service.client.bodies import encode
from modelpool.service.client.events import read_results
from modelpool.service.client.frames import as_frame, as_split, is_frame
from modelpool.service.client.packing import Package
from modelpool.service.errors import STATUSES, UnreachableError
from modelpool.service.formats import schemas
from modelpool.service.formats.json_writer import dumps

DEFAULT_URL = "http://127.0.0.1:8000"
_ERRORS = {status: kind for kind, (status, _) in STATUSES.items()}
_RETRIED = (429, 503)
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0
_Reply = TypeVar("_Reply")

Version = str | int | None


class Prediction(dict[str, Array]):
    """The outputs by name, and the model and version that gave them."""

    model: str
    version: str
    trace_id: str | None
    truncated: int
    """How many texts were cut to the model's length."""


class Client:
    """Any number of threads may share one. The server's errors are raised as the library's own exceptions.

    `timeout` is each call's deadline in seconds, within which a 429 or a 503 is tried again, unless `retry` is off.
    Other keywords, such as `verify`, go to `httpx.Client`.
    """

    def __init__(
        self,
        url: str = DEFAULT_URL,
        *,
        api_key: str | None = None,
        timeout: float | None = 60,
        retry: bool = True,
        **httpx_options: Any,
    ) -> None:
        if is_loopback((base_url := parse_url(url)).host):  # its admin key must not go to a proxy
            direct = {f"all://{base_url.netloc.decode()}": None}
            httpx_options = {"auth": LocalAdminKey(), "mounts": direct} | httpx_options
        self._http = httpx.Client(base_url=base_url, **httpx_options)
        if api_key:
            self._http.headers["authorization"] = f"Bearer {api_key.strip()}"
        self._timeout, self._retry = timeout, retry

    def predict(
        self,
        model: str | None,
        inputs: Any,
        *,
        version: Version = None,
        method: str | None = None,
        outputs: Sequence[str] | None = None,
        timeout: float | None = None,
        trace: bool | None = None,
        truncate: bool | None = None,
        keep: Sequence[str] = (),
        session: str | None = None,
    ) -> Any:
        """`inputs` is values by name, or the one value of a model with one input. `None` is the default model.

        A value is an array, texts, or images and audio as a file's bytes or Path. The result is a Prediction.
        A pandas or polars DataFrame gives a DataFrame instead, with its index and the columns named in `keep`.
        """
        keep = [keep] if isinstance(keep, str) else keep
        meta = self._table_metadata(model, version, method) if is_frame(inputs) else None
        if keep and not meta:
            raise InvalidInputError("`keep` is for a DataFrame, sent to a model that takes a table")
        media_type, body = _encode_frame(inputs, keep, meta) if meta else encode(inputs)
        timeout = self._timeout if timeout is None else timeout
        query: dict[str, Any] = {"model": model, "version": version, "method": method, "outputs": outputs}
        query |= {"trace": trace, "timeout": timeout, "truncate": truncate, "session": session}
        headers = {"content-type": media_type, "accept": "application/x-npz"}
        reply = self.request("POST", "/predict", query, body, headers, timeout)
        prediction = Prediction({name: array.copy() for name, array in read_npz(reply.content).items()})
        prediction.model, prediction.version = unquote(reply.headers["x-model"]), reply.headers["x-model-version"]
        prediction.trace_id = reply.headers.get("x-trace-id")
        prediction.truncated = int(reply.headers.get("x-truncated", 0))
        if not meta:
            return prediction
        if prediction.version != meta.version:  # a canary's classes may be in another order
            meta = self.metadata(prediction.model, version=prediction.version, method=method)
        return as_frame(prediction, {spec.name: spec.classes for spec in meta.outputs}, inputs, keep)

    def stream(
        self,
        model: str | None,
        inputs: Any,
        *,
        version: Version = None,
        method: str | None = None,
        outputs: Sequence[str] | None = None,
        timeout: float | None = None,
        session: str | None = None,
    ) -> Generator[dict[str, Any], None, None]:
        """Yields each result's outputs as it comes, as JSON values. Closing the generator stops the work."""
        (media_type, body), timeout = encode(inputs), self._timeout if timeout is None else timeout
        query = {"model": model, "version": version, "method": method, "outputs": outputs, "session": session}
        headers = {"content-type": media_type, "accept": "text/event-stream"}
        reply = self.request("POST", "/predict", query | {"timeout": timeout}, body, headers, timeout, stream=True)
        with closing(reply), self._reaching_the_server(timeout or math.inf):
            yield from read_results(reply.iter_bytes())

    @contextmanager
    def session(self, model: str, *, version: Version = None) -> Iterator[str]:
        """Opens a session, gives its id, and closes it at the end of the block."""
        opened = self._call(schemas.OpenedSession, "POST", "models", model, "sessions", version=version)
        try:
            yield opened.session
        finally:
            with suppress(NotFoundError):  # it has ended already
                self.request("DELETE", _path("models", model, "sessions", opened.session))

    def models(self) -> list[schemas.ModelStatus]:
        return self._call(schemas.ModelList, "GET", "models").models

    def metadata(self, model: str, *, version: Version = None, method: str | None = None) -> schemas.Metadata:
        return self._call(schemas.Metadata, "GET", "models", model, "meta", version=version, method=method)

    def plan(self, model: str, *, version: Version = None, method: str | None = None) -> list[Operator]:
        return self._call(schemas.Plan, "GET", "models", model, "plan", version=version, method=method).operators

    def traces(self, model: str) -> list[schemas.TraceSummary]:
        return self._call(schemas.TraceList, "GET", "models", model, "traces").traces

    def trace(self, trace_id: str) -> Trace:
        return self._call(Trace, "GET", "traces", trace_id)

    def shrink(self, model: str | None = None) -> Shrinkage:
        """Free the idle memory of one model, or of all."""
        return self._call(Shrinkage, "POST", *(() if model is None else ("models", model)), "shrink")

    def load(self, model: str, *, version: Version = None) -> list[schemas.ModelStatus]:
        return self._call(schemas.ModelList, "POST", "models", model, "load", version=version).models

    def unload(self, model: str, *, version: Version = None) -> list[schemas.ModelStatus]:
        return self._call(schemas.ModelList, "POST", "models", model, "unload", version=version).models

    def push(
        self, model: str, path: str | Path, *, progress: Callable[[int, int], None] | None = None
    ) -> schemas.Pushed:
        """Upload a file or a folder as a candidate. `progress` gets the bytes sent so far, and their total."""
        package = Package(Path(path))
        self.jobs()  # so that the key is settled before an upload that can't be sent twice

        def chunks() -> Generator[bytes, None, None]:
            sent = 0
            for chunk in package:
                yield chunk
                sent += len(chunk)
                if progress:
                    progress(sent, package.size)

        with closing(chunks()) as body:  # which ends the packing, if the upload fails
            reply = self.request("POST", _path("models", model, "versions"), None, body, package.headers, math.inf)
        return _parse(schemas.Pushed, reply)

    def shadow(self, model: str, version: str | int, *, share: float = 1) -> schemas.Release:
        return self._call(schemas.Release, "POST", "models", model, "versions", version, "shadow", share=share)

    def canary(self, model: str, version: str | int, *, share: float, force: bool = False) -> schemas.Release:
        return self._call(
            schemas.Release, "POST", "models", model, "versions", version, "canary", share=share, force=force
        )

    def release(self, model: str) -> schemas.Release:
        return self._call(schemas.Release, "GET", "models", model, "release")

    def promote(self, model: str, version: str | int, *, force: bool = False) -> list[schemas.ModelStatus]:
        """`force` goes ahead although the version's changes would break the default's callers."""
        return self._call(
            schemas.ModelList, "POST", "models", model, "versions", version, "promote", force=force
        ).models

    def rollback(self, model: str, *, from_version: Version = None) -> list[schemas.ModelStatus]:
        """With `from_version`, it raises ConflictError unless that is the default."""
        return self._call(schemas.ModelList, "POST", "models", model, "rollback", **{"from": from_version}).models

    def discard(self, model: str, version: str | int) -> list[schemas.ModelStatus]:
        return self._call(schemas.ModelList, "DELETE", "models", model, "candidates", version).models

    def candidates(self, model: str) -> list[schemas.Candidate]:
        return self._call(schemas.CandidateList, "GET", "models", model, "candidates").candidates

    def train(self, model: str, data: Mapping[str, Any], *, version: Version = None, **settings: Any) -> schemas.Job:
        """Start to fine-tune. `data` has the model's inputs by name, and `labels` or `targets`."""
        body = write_npz({name: np.asarray(one) for name, one in data.items()})
        query, headers = settings | {"version": version}, {"content-type": "application/x-npz"}
        return _parse(schemas.Job, self.request("POST", _path("models", model, "train"), query, body, headers))

    def jobs(self) -> list[schemas.Job]:
        return self._call(schemas.JobList, "GET", "jobs").jobs

    def job(self, job_id: str) -> schemas.Job:
        return self._call(schemas.Job, "GET", "jobs", job_id)

    def cancel(self, job_id: str) -> schemas.Job:
        return self._call(schemas.Job, "DELETE", "jobs", job_id)

    def request(
        self,
        http_method: str,
        path: str,
        query: Mapping[str, Any] | None = None,
        body: bytes | Iterator[bytes] | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: float | None = None,
        *,
        stream: bool = False,
    ) -> httpx.Response:
        """Call any route, with the same key, retries and exceptions. With `stream`, the caller reads and closes it."""
        seconds = timeout or self._timeout or math.inf
        deadline, pause = time.monotonic() + seconds, _FIRST_PAUSE
        given = {name: value for name, value in (query or {}).items() if value is not None}
        while True:
            left = None if math.isinf(seconds) else max(deadline - time.monotonic(), 1e-3)
            with self._reaching_the_server(seconds):
                request = self._http.build_request(
                    http_method, path, params=given or None, content=body, headers=headers, timeout=left
                )
                if (reply := self._http.send(request, stream=stream)).is_success:
                    return reply
                reply.read()
            asked = reply.headers.get("retry-after", "")
            wait = (int(asked) if asked.isdecimal() else pause) * random.uniform(1, 1.5)
            may_retry = self._retry and reply.status_code in _RETRIED and not isinstance(body, Iterator)
            if not may_retry or time.monotonic() + wait >= deadline:
                raise _error_in(reply)
            time.sleep(wait)
            pause = min(2 * pause, _LONGEST_PAUSE)

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _reaching_the_server(self, seconds: float) -> Iterator[None]:
        try:
            yield
        except httpx.TimeoutException as error:
            raise DeadlineExceededError(f"no answer within {seconds:g} seconds") from error
        except httpx.HTTPError as error:
            raise UnreachableError(
                f"no answer from {self._http.base_url}: {error}; is the server running there?"
            ) from error

    def _table_metadata(self, model: str | None, version: Version, method: str | None) -> schemas.Metadata | None:
        """The model's metadata if it takes a table. Otherwise a DataFrame is sent as a plain array."""
        if len(names := {model} if model else {row.name for row in self.models()}) != 1:
            return None
        meta = self.metadata(names.pop(), version=version, method=method)
        is_a_column = (spec.columns or spec.nullable or spec.shape == [-1] for spec in meta.inputs)
        return meta if len(meta.inputs) > 1 or all(is_a_column) else None

    def _call(self, reply_type: type[_Reply], http_method: str, *path: str | int, **query: Any) -> _Reply:
        return _parse(reply_type, self.request(http_method, _path(*path), query))


def parse_url(url: str) -> httpx.URL:
    try:
        return httpx.URL(url if "://" in url else f"http://{url}")
    except httpx.InvalidURL as error:
        raise UnreachableError(f"{quote(url)} is not a URL: {error}") from error


def _encode_frame(frame: Any, keep: Sequence[str], meta: schemas.Metadata) -> tuple[str, bytes]:
    table = as_split(frame, keep, [name for spec in meta.inputs for name in spec.columns or [spec.name]])
    if [len(spec.shape or ()) for spec in meta.inputs] == [2] and not meta.inputs[0].columns:
        return encode(table["data"])
    return "application/json", dumps({"dataframe_split": table})


def _path(*parts: str | int) -> str:
    return "/" + "/".join(percent_encode(str(part), safe="") for part in parts)


def _parse(reply_type: type[_Reply], reply: httpx.Response) -> _Reply:
    return TypeAdapter(reply_type).validate_json(reply.content)


def _error_in(reply: httpx.Response) -> ModelpoolError:
    try:
        message = schemas.Error.model_validate_json(reply.content).error
    except ValidationError:  # from a proxy, or another program on that port
        message = f"{reply.status_code} {reply.reason_phrase}: {quote(reply.text)}"
    return _ERRORS.get(reply.status_code, ModelpoolError)(message)
