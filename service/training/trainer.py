"""One training run, as a worker process does it. The server names this class, and never imports it."""

import io
import math
import os
from pathlib import Path
from time import monotonic
from typing import BinaryIO

from modelpool.runtime.core.errors import ConflictError, InvalidInputError
from modelpool.runtime.core.npy import NPY_MAGIC, NPZ_MAGIC, read_npz
from modelpool.runtime.core.specs import MethodSpec
from modelpool.runtime.core.values import converted
from modelpool.runtime.releases.training_records import Epoch, Progress, Report, TrainingOptions
from modelpool.runtime.tools.training.data import ANSWERS, Dataset, with_any_rows
from modelpool.runtime.tools.training.fitting import Fitting
from modelpool.runtime.tools.training.learner import format_of
from modelpool.service.formats.compression import decompress
from modelpool.service.formats.json_inputs import read_tensors
from modelpool.service.formats.json_reader import JsonDocument, plain

_SECONDS_BETWEEN_REPORTS = 0.1


class Trainer:
    """Making it checks the model and the data. Call `advance` until it gives None, and then `save`."""

    def __init__(
        self, model: Path, data: Path, options: TrainingOptions, cpus: int, limit: int = 0, coding: bytes = b"identity"
    ) -> None:
        self._learner = format_of(model).open_learner(model, options, cpus)
        with data.open("rb") as file:
            is_plain = coding == b"identity"
            stream = file if is_plain else io.BytesIO(decompress(file.read(), coding, limit, "--max-training-data"))
            dataset = _read_data(stream, with_any_rows(self._learner.method), limit or math.inf)
        self._fitting = Fitting(self._learner, dataset, options)
        self._steps = self._fitting.run()

    def advance(self) -> tuple[Progress, list[Epoch]] | None:
        """Works for a moment. Gives the progress, and the epochs that have ended meanwhile."""
        progress, known, until = None, len(self._fitting.epochs), monotonic() + _SECONDS_BETWEEN_REPORTS
        for progress in self._steps:  # noqa: B007 - only the last is wanted
            if monotonic() > until:
                break
        return None if progress is None else (progress, self._fitting.epochs[known:])

    def save(self, path: Path) -> Report:
        try:
            with path.open("wb") as file:
                file.write(self._learner.export())
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise ConflictError(f"the trained model can't be written: {error.strerror}") from None
        return self._fitting.report


def _read_data(stream: BinaryIO, method: MethodSpec, limit: float) -> Dataset:
    start = stream.read(len(NPY_MAGIC))
    if start.startswith(NPZ_MAGIC):
        return Dataset.of_arrays(method, read_npz(stream, limit))
    if start == NPY_MAGIC:
        raise InvalidInputError('a .npy file holds one array; save the inputs and "labels" together as an .npz')
    document = JsonDocument(start + stream.read())
    fields = document.fields(document.root, "the data", frozenset({"inputs", "instances", *ANSWERS}))
    inputs = read_tensors(document, fields.pop("inputs", None), fields.pop("instances", None), method)
    return Dataset.of(converted(inputs), {name: plain(node) for name, node in fields.items()})
