"""The server's routes as methods."""

import math
import random
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote as percent_encode
from urllib.parse import unquote

import httpx
import numpy as np
from pydantic import TypeAdapter, ValidationError

from modelpool.runtime.core.errors import DeadlineExceededError, InvalidInputError, ModelpoolError, quote
from modelpool.runtime.core.npy import read_npz, write_npz
from modelpool.runtime.core.specs import Array
from modelpool.runtime.core.tracing import Operator, Trace
from modelpool.runtime.system.memory import Shrinkage
from modelpool.service.access.key_file import is_loopback
from modelpool.service.client.auth import LocalAdminKey
from modelpool.service.client.bodies import Split, encode
from modelpool.service.client.frames import as_frame, as_split, is_frame
from modelpool.service.client.packing import Package
from modelpool.service.errors import STATUSES, UnreachableError
from modelpool.service.formats.schemas import (
    Candidate,
    CandidateList,
    Error,
    Job,
    JobList,
    Metadata,
    ModelList,
    ModelStatus,
    Plan,
    Pushed,
    Release,
    TraceList,
    TraceSummary,
)

DEFAULT_URL = "http://127.0.0.1:8000"
_ERRORS = {status: kind for kind, (status, _) in STATUSES.items()}
_RETRIED = (429, 503)
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0
_TRACE, _SHRINKAGE = TypeAdapter(Trace), TypeAdapter(Shrinkage)

Version = str | int | None


class Prediction(dict[str, Array]):
    """The outputs by name, and what gave them."""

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
    ) -> Any:
        """`inputs` is values by name, or the one value of a model with one input. `None` is the default model.

        A value is an array, texts, or images: each as a file's bytes or its Path. The result is a Prediction.
        A pandas or polars DataFrame gives a DataFrame instead, with its index and the columns named in `keep`.
        """
        keep = [keep] if isinstance(keep, str) else keep
        if is_frame(inputs) and (meta := self._table_taker(model, version, method)):
            table = as_split(inputs, keep, [name for spec in meta.inputs for name in spec.columns or [spec.name]])
            is_matrix = [len(spec.shape or ()) for spec in meta.inputs] == [2] and not meta.inputs[0].columns
            answer = self.predict(
                model,
                table["data"] if is_matrix else Split(table),
                version=version,
                method=method,
                outputs=outputs,
                timeout=timeout,
                trace=trace,
                truncate=truncate,
            )
            if answer.version != meta.version:  # a canary's classes may be in another order
                meta = self.metadata(answer.model, version=answer.version, method=method)
            return as_frame(answer, {spec.name: spec.classes for spec in meta.outputs}, inputs, keep)
        if keep:
            raise InvalidInputError("`keep` is for a DataFrame, sent to a model that takes a table")
        media_type, body = encode(inputs)
        timeout = self._timeout if timeout is None else timeout
        query = {"model": model, "version": version, "method": method, "outputs": outputs, "trace": trace}
        headers = {"content-type": media_type, "accept": "application/x-npz"}
        reply = self.request(
            "POST", "/predict", query | {"timeout": timeout, "truncate": truncate}, body, headers, timeout
        )
        prediction = Prediction({name: array.copy() for name, array in read_npz(reply.content).items()})
        prediction.model, prediction.version = unquote(reply.headers["x-model"]), reply.headers["x-model-version"]
        prediction.trace_id = reply.headers.get("x-trace-id")
        prediction.truncated = int(reply.headers.get("x-truncated", 0))
        return prediction

    def models(self) -> list[ModelStatus]:
        return ModelList.model_validate_json(self.request("GET", "/models").content).models

    def metadata(self, model: str, *, version: Version = None, method: str | None = None) -> Metadata:
        return Metadata.model_validate_json(self._ask("GET", model, "meta", version=version, method=method))

    def plan(self, model: str, *, version: Version = None, method: str | None = None) -> list[Operator]:
        return Plan.model_validate_json(self._ask("GET", model, "plan", version=version, method=method)).operators

    def traces(self, model: str) -> list[TraceSummary]:
        return TraceList.model_validate_json(self._ask("GET", model, "traces")).traces

    def trace(self, trace_id: str) -> Trace:
        return _TRACE.validate_json(self.request("GET", f"/traces/{percent_encode(trace_id, safe='')}").content)

    def shrink(self, model: str | None = None) -> Shrinkage:
        """One model, or all."""
        content = self.request("POST", "/shrink").content if model is None else self._ask("POST", model, "shrink")
        return _SHRINKAGE.validate_json(content)

    def load(self, model: str, *, version: Version = None) -> list[ModelStatus]:
        return ModelList.model_validate_json(self._ask("POST", model, "load", version=version)).models

    def unload(self, model: str, *, version: Version = None) -> list[ModelStatus]:
        return ModelList.model_validate_json(self._ask("POST", model, "unload", version=version)).models

    def push(self, model: str, path: str | Path, *, progress: Callable[[int, int], None] | None = None) -> Pushed:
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
            reply = self.request("POST", _route(model, "versions"), None, body, package.headers, math.inf)
        return Pushed.model_validate_json(reply.content)

    def shadow(self, model: str, version: str | int, *, share: float = 1) -> Release:
        return Release.model_validate_json(self._ask("POST", model, "versions", version, "shadow", share=share))

    def canary(self, model: str, version: str | int, *, share: float, force: bool = False) -> Release:
        content = self._ask("POST", model, "versions", version, "canary", share=share, force=force)
        return Release.model_validate_json(content)

    def release(self, model: str) -> Release:
        return Release.model_validate_json(self._ask("GET", model, "release"))

    def promote(self, model: str, version: str | int, *, force: bool = False) -> list[ModelStatus]:
        """`force` goes ahead although the version's changes would break the default's callers."""
        content = self._ask("POST", model, "versions", version, "promote", force=force)
        return ModelList.model_validate_json(content).models

    def rollback(self, model: str, *, from_version: Version = None) -> list[ModelStatus]:
        """With `from_version`, it raises ConflictError unless that is the default."""
        return ModelList.model_validate_json(self._ask("POST", model, "rollback", **{"from": from_version})).models

    def discard(self, model: str, version: str | int) -> list[ModelStatus]:
        return ModelList.model_validate_json(self._ask("DELETE", model, "candidates", version)).models

    def candidates(self, model: str) -> list[Candidate]:
        return CandidateList.model_validate_json(self._ask("GET", model, "candidates")).candidates

    def train(self, model: str, data: Mapping[str, Any], *, version: Version = None, **settings: Any) -> Job:
        """Start to fine-tune. `data` has the model's inputs by name, and `labels` or `targets`."""
        body, kind = (
            write_npz({name: np.asarray(one) for name, one in data.items()}),
            {"content-type": "application/x-npz"},
        )
        return Job.model_validate_json(
            self.request("POST", _route(model, "train"), settings | {"version": version}, body, kind).content
        )

    def jobs(self) -> list[Job]:
        return JobList.model_validate_json(self.request("GET", "/jobs").content).jobs

    def job(self, job_id: str) -> Job:
        return Job.model_validate_json(self.request("GET", f"/jobs/{percent_encode(job_id, safe='')}").content)

    def cancel(self, job_id: str) -> Job:
        return Job.model_validate_json(self.request("DELETE", f"/jobs/{percent_encode(job_id, safe='')}").content)

    def request(
        self,
        http_method: str,
        path: str,
        query: Mapping[str, Any] | None = None,
        body: bytes | Iterator[bytes] | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> httpx.Response:
        """Any route, with the same key, retries and exceptions."""
        seconds = timeout or self._timeout or math.inf
        deadline, pause = time.monotonic() + seconds, _FIRST_PAUSE
        given = {name: value for name, value in (query or {}).items() if value is not None}
        while True:
            left = None if math.isinf(seconds) else max(deadline - time.monotonic(), 1e-3)
            try:
                reply = self._http.request(
                    http_method, path, params=given or None, content=body, headers=headers, timeout=left
                )
            except httpx.TimeoutException as error:
                raise DeadlineExceededError(f"no answer within {seconds:g} seconds") from error
            except httpx.HTTPError as error:
                raise UnreachableError(
                    f"no answer from {self._http.base_url}: {error}; is the server running there?"
                ) from error
            if reply.is_success:
                return reply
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

    def _table_taker(self, model: str | None, version: Version, method: str | None) -> Metadata | None:
        """To a model that takes one plain tensor a DataFrame is an array, and the answer is a Prediction."""
        if len(names := {model} if model else {row.name for row in self.models()}) != 1:
            return None
        meta = self.metadata(names.pop(), version=version, method=method)
        is_a_column = (spec.columns or spec.nullable or spec.shape == [-1] for spec in meta.inputs)
        return meta if len(meta.inputs) > 1 or all(is_a_column) else None

    def _ask(self, http_method: str, model: str, *route: str | int, **query: Any) -> bytes:
        return self.request(http_method, _route(model, *route), query).content


def parse_url(url: str) -> httpx.URL:
    try:
        return httpx.URL(url if "://" in url else f"http://{url}")
    except httpx.InvalidURL as error:
        raise UnreachableError(f"{quote(url)} is not a URL: {error}") from error


def _route(*parts: str | int) -> str:
    return "/models/" + "/".join(percent_encode(str(part), safe="") for part in parts)


def _error_in(reply: httpx.Response) -> ModelpoolError:
    try:
        message = Error.model_validate_json(reply.content).error
    except ValidationError:  # from a proxy, or another program on that port
        message = f"{reply.status_code} {reply.reason_phrase}: {quote(reply.text)}"
    return _ERRORS.get(reply.status_code, ModelpoolError)(message)
