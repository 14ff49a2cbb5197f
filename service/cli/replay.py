"""Sends a payload log's requests to a version, and compares its answers with the logged ones."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from modelpool.runtime.core.errors import EngineError, InvalidInputError, NotFoundError, TooLargeError, quote
from modelpool.runtime.core.specs import TensorSpec, Values
from modelpool.runtime.core.values import conform
from modelpool.runtime.releases.comparison import Comparison, differences
from modelpool.service.cli.releases import print_comparison
from modelpool.service.client import Client
from modelpool.service.formats.schemas import Compared, Metadata

_FIELDS = ("request_id", "model", "method", "options", "inputs", "outputs")


def is_payload_log(file: Path) -> bool:
    """Whether the file is a .jsonl whose first line has a payload log's fields."""
    if file.suffix.lower() != ".jsonl" or not file.is_file():
        return False
    with file.open("rb") as lines, suppress(ValueError, RecursionError):
        first = json.loads(next(filter(bytes.strip, lines), b""))
        return isinstance(first, dict) and first.keys() >= set(_FIELDS)
    return False


def replay(client: Client, name: str, log: Path, version: str | None) -> None:
    meta, comparison, failed, skipped, last_error = client.metadata(name, version=version), Comparison(), 0, 0, None
    for line in _lines(log):
        # Another dialect's options, such as `dimensions`, changed its answer.
        if line["model"] != meta.name or line["options"].keys() - {"truncate"}:
            skipped += 1
            continue
        method = line["method"] if line["method"] in meta.methods and not meta.handler else None
        body = {"model": name, "version": meta.version, "method": method, "inputs": line["inputs"], **line["options"]}
        if line["columns"]:  # which another version may take in another order
            body["dataframe_split"] = {"columns": line["columns"], "data": [*body.pop("inputs").values()][0]}  # noqa: RUF015
        try:
            answer = client.request("POST", "/predict", body=json.dumps(body).encode()).json()["outputs"]
        except (InvalidInputError, TooLargeError, NotFoundError, EngineError) as error:
            failed, last_error = failed + 1, str(error)
        else:
            logged, replayed = (_with_dtypes(meta, method, one) for one in (line["outputs"], answer))
            comparison.add(line["request_id"], differences(logged, replayed))
    if not comparison.compared + failed:
        raise InvalidInputError(f"{log.name} has no request to {quote(meta.name)} that can be sent again")
    note = f" {skipped} lines were for other models or dialects." if skipped else ""
    print(f"Version {meta.version} against the log.{note}")
    print_comparison(Compared.model_validate(comparison.report() | {"failed": failed, "error": last_error}))


def _lines(log: Path) -> Iterator[dict[str, Any]]:
    with log.open("rb") as file:
        size = log.stat().st_size  # the server may be adding our own requests to it
        for number, text in enumerate(file, 1):
            if (size := size - len(text)) < 0:
                return
            try:
                if text.strip():
                    line = {"columns": None} | json.loads(text)
                    yield {key: line[key] for key in (*_FIELDS, "columns")}
            except (ValueError, KeyError, TypeError) as error:
                raise InvalidInputError(f"{log.name}, line {number}: not a line of a payload log") from error


def _with_dtypes(meta: Metadata, method: str | None, outputs: Values) -> Values:
    """Converts outputs from JSON, which has no number types, to the model's dtypes."""
    typed = dict(outputs)
    for spec in meta.methods[method].outputs if method else meta.outputs:
        for dtype in ("float32", spec.dtype):  # the logged version may have given fractions where this one doesn't
            with suppress(InvalidInputError, KeyError):
                typed[spec.name] = conform(TensorSpec(spec.name, dtype, None), outputs[spec.name])
    return typed
