"""A table whose cells are Python's own values, as JSON gives them."""

import marshal
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any, TypeVar

import numpy as np

from modelpool.runtime.core.errors import InvalidInputError, quote
from modelpool.runtime.core.specs import Array, TensorSpec
from modelpool.runtime.core.values import conform
from modelpool.service.formats.tables.columns import cell_error, fill_missing

_Row = TypeVar("_Row")
_CELLS_IN_A_PART = 16_384
_NUMBERS: dict[str, set[type]] = {"float64": {int, float}, "int64": {int}}


def in_parts(rows: Iterable[_Row], width: int) -> Iterator[list[_Row]]:
    rows = iter(rows)
    while part := [*islice(rows, _CELLS_IN_A_PART // (width or 1) + 1)]:
        yield part


class Columns:
    """Turns rows into columns, a part at a time.

    A cell takes ten times the memory as a Python object that it did as text, so all but the last part are packed.
    """

    def __init__(self, width: int) -> None:
        self._packed: list[list[bytes]] = []
        self._last: list[Sequence[Any]] = [()] * width

    def add(self, rows: Iterable[Iterable[Any]]) -> None:
        if self._last and self._last[0]:
            self._packed.append([marshal.dumps(tuple(column)) for column in self._last])
        self._last = [*zip(*rows, strict=True)]

    def __getitem__(self, position: int) -> Sequence[Any]:
        if not self._packed:
            return self._last[position]
        return [*chain.from_iterable(marshal.loads(part[position]) for part in self._packed), *self._last[position]]


@dataclass
class Cells:
    names: Sequence[str]
    columns: Sequence[Sequence[Any]] | Columns
    indexes: Sequence[Any] = ()

    @classmethod
    def from_rows(cls, names: Sequence[str], rows: Iterable[Any]) -> "Cells":
        columns, count = Columns(len(names)), 0
        for part in in_parts(rows, len(names)):
            for index, row in enumerate(part, count):
                if type(row) is not list or len(row) != len(names):
                    raise InvalidInputError(
                        f"row {index} must have {len(names)} values, one for each column, got {quote(row)}"
                    )
            columns.add(part)
            count += len(part)
        return cls(names, columns)

    def read(self, position: int, spec: TensorSpec) -> Array:
        return column_of(self.columns[position], spec)

    def kept(self, position: int) -> Any:
        return np.fromiter(self.columns[position], object)


def column_of(cells: Sequence[Any], spec: TensorSpec) -> Array:
    # Most columns need no conversion, and the general way costs ten times this.
    kinds = {*map(type, cells)}
    if spec.dtype in _NUMBERS and kinds <= _NUMBERS[spec.dtype]:
        with suppress(OverflowError):
            return np.array(cells, spec.numpy_dtype)
    if spec.dtype == "string" and kinds == {str} and "".join(cells).isascii():
        return np.array([*map({}.setdefault, cells, cells)], object)  # equal texts share their memory
    cells = fill_missing([*cells], spec)
    flat = spec if spec.shape == (-1,) or (cells and type(cells[0]) is list) else replace(spec, shape=(-1,))
    try:
        array: Array = conform(flat, cells)
    except InvalidInputError:
        for row, cell in enumerate(cells):
            try:
                conform(flat, [cell])
            except InvalidInputError as error:
                raise cell_error(row, spec, str(error).removeprefix(str(spec.invalid("")))) from None
        raise
    return array
