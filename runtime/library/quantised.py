"""The int8 graph that `modelpool tune` keeps beside a model. Its record is in the graph's own metadata."""

from pathlib import Path

from pydantic import BaseModel, ValidationError

from modelpool.runtime.core.accuracy import noise
from modelpool.runtime.core.errors import LoadError
from modelpool.runtime.engines.onnx import graph
from modelpool.runtime.library.program import Program
from modelpool.runtime.library.samples import find_sample
from modelpool.runtime.sources.manifest import Manifest
from modelpool.runtime.system.fingerprint import digest

_KEY = "modelpool.int8"


class Record(BaseModel):
    format: int = 1
    made_from: list[str]
    """See `digests_of`."""
    tolerance: float
    error: float
    held_out: int
    """How many samples gave that error."""
    by_task: bool
    """Whether the error is in the terms of the model's task."""
    made_up_noise: float
    """What another CPU should get too."""


def digests_of(manifest: Manifest, exact: Program) -> list[str]:
    """Of the model's files and of their export, which is what `modelpool pack` puts in their place."""
    files = [[manifest.main, *manifest.companions]]
    if exact._path and exact._path != manifest.main:
        files.append([exact._path, *graph.external_files(exact._path)])
    return [*map(digest, files)]


def made_up_noise(quantised: Program, exact: Program) -> float:
    method = exact.method()
    with quantised.predictor() as ours, exact.predictor() as theirs:
        if (inputs := find_sample(theirs, method)) is None:
            return 0
        got, wanted = (one.run_validated(method.name, inputs, method.output_names) for one in (ours, theirs))
    return min(noise(got, wanted), 1e9)


def with_record(content: bytes, record: Record) -> bytes:
    (model := graph.parse(content)).metadata_props.add(key=_KEY, value=record.model_dump_json())
    return bytes(model.SerializeToString())


def read_record(path: Path) -> Record:
    try:
        return Record.model_validate_json(
            next((one.value for one in graph.parse(path).metadata_props if one.key == _KEY), "")
        )
    except (ValidationError, LoadError, OSError):
        raise LoadError("it is damaged, or `modelpool tune` didn't write it") from None
