"""Rows: which requests have them, how requests are joined into one run, and where each one's part of the answer is."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from modelpool.runtime.core.errors import InvalidInputError, quote
from modelpool.runtime.core.job import Job
from modelpool.runtime.core.rows import slice_rows
from modelpool.runtime.core.sameness import is_records
from modelpool.runtime.core.specs import MethodSpec, Values
from modelpool.runtime.core.values import concatenate, size_of


class MixedRowsError(Exception):
    """A batch's answer is not its members' answers, one after another."""


class NotMergeableError(InvalidInputError):
    """A merged job can't run as one, so its requests are to come again in smaller groups."""


def count_rows(inputs: Values) -> int:
    """The length of the first axis that all the inputs share, or 0 if they share none."""
    rows = 0
    for value in inputs.values():
        shape = getattr(value, "shape", None)
        if not shape or not shape[0] or rows not in (0, shape[0]):
            return 0
        rows = shape[0]
    return rows


def check_rows(outputs: Values, rows: int) -> None:
    for name, value in outputs.items():
        if shape_of(value)[:1] != (rows,):
            raise MixedRowsError(f"output {quote(name)} doesn't have one row for each input row")


def pick_rows(inputs: Values, rows: Sequence[int]) -> Values:
    """Numbers past the last row begin again at the first."""
    return {name: array.take(rows, 0, mode="wrap") for name, array in inputs.items()}


class Collator:
    """Stacks one method's requests along their first axis, with no padding."""

    def __init__(self, method: MethodSpec) -> None:
        self.method = method
        self.row_axes: dict[str, list[int]] = {}
        """For each output that has been measured, the axes that follow the request's rows."""
        self._names = [spec.name for spec in method.required_inputs]
        self._optional_columns = [one.name for one in method.inputs if one.optional and one.nullable and not one.unused]
        self._joinable = {*self._names, *self._optional_columns}

    def obstacle(self) -> str | None:
        """Why the method's requests can't be joined, going by its specs."""
        for spec in self.method.required_inputs:
            if spec.kind != "tensor" or not spec.shape or spec.shape[0] != -1:
                return f"input {quote(spec.name)} has no free first axis"
        return None if self._joinable else "the model needs no inputs"

    def covered(self, inputs: Values) -> Values:
        return {name: value for name, value in inputs.items() if name in self._joinable}

    def covers(self, inputs: Values) -> bool:
        """Only required inputs and columns are probed, so a request with any other runs alone."""
        return len(inputs) == len(self._names) or inputs.keys() <= self._joinable

    def measure(self, job: Job, batchable: bool) -> None:
        """Sets the job's size in bytes, its rows and, if it can share a batch, its key."""
        inputs = job.inputs
        job.size, rows = size_of(inputs), count_rows(inputs)
        job.rows = rows or 1
        if batchable and rows and self.covers(inputs) and "params" not in job.options:
            job.key = (job.outputs, *[inputs[name].shape[1:] for name in self._names])
            if self._optional_columns:
                job.key = job.key, frozenset(inputs)

    def join(self, requests: Sequence[Values]) -> Values:
        return {name: concatenate([request[name] for request in requests]) for name in requests[0]}

    def split(self, values: Values, rows: Sequence[int], joined: Values) -> list[Values]:
        """Each request's part of a run's outputs, or of its inputs, which are `joined`."""
        check_rows(values, sum(rows))
        return slice_rows(values, rows)

    def rows_first(self, outputs: Values, rows: int) -> Values:
        """The outputs with the request's rows on their first axis, for a reply that lists them by row."""
        arranged = {}
        for name, value in outputs.items():
            shape = shape_of(value)
            axes = self.row_axes[name] if name in self.row_axes else self._declared_row_axes(name, shape, rows)
            axis = next((axis for axis in axes if shape[axis : axis + 1] == (rows,)), None)
            # One output is passed on whole, unless it would be taken for rows that it doesn't have.
            if axis is None and rows != 1 and shape[:1] == (rows,):
                raise _no_rows(name)
            if axis is None and len(outputs) > 1 and shape[:1] != (rows,):
                raise _no_rows(name)
            arranged[name] = np.moveaxis(value, axis, 0) if axis else value
        return arranged

    def _declared_row_axes(self, name: str, shape: tuple[int, ...], rows: int) -> list[int]:
        """With no measurement, only an axis that nothing else could be mistaken for."""
        axes = [axis for axis, size in enumerate(shape) if size == rows]
        declared = self.method.output(name).tensor_shape
        if declared and len(declared) == len(shape) and self.obstacle() is None:
            axes = [axis for axis in axes if declared[axis] == -1]
        return axes if len(axes) == 1 or rows <= 1 else []


def shape_of(output: Any) -> tuple[int, ...]:
    """Records count as rows. Sequences and maps have no axes."""
    if isinstance(output, np.ndarray):
        return tuple(output.shape)
    return (len(output),) if is_records(output) else ()


def _no_rows(name: str) -> InvalidInputError:
    return InvalidInputError(
        f'output {quote(name)} has no axis that is known to hold the rows, so send "inputs" in place of "instances"'
    )
