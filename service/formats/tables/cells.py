"""A table whose cells are Python's own values, as JSON gives them."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any

import numpy as np

from modelpool.runtime.core.errors import InvalidInputError, quote
from modelpool.runtime.core.specs import Array, TensorSpec
from modelpool.runtime.core.values import conform
from modelpool.service.formats.tables.columns import cell_error, fill_missing

_NEED_NO_CONVERSION: set[tuple[object, ...]] = {("float64", float), ("float64", int), ("int64", int), ("string", str)}
_NEED_NO_CONVERSION |= {("float64", float, int), ("float64", int, float)}


@dataclass
class Cells:
    names: Sequence[str]
    columns: Sequence[Sequence[Any]]
    indexes: Sequence[Any] = ()

    @classmethod
    def from_records(cls, records: list[dict[str, Any]]) -> "Cells":
        for index, record in enumerate(records):
            if record.keys() != records[0].keys():
                raise InvalidInputError(
                    f"instance {index} has {quote([*record])}, but the first has {quote([*records[0]])}"
                )
        return cls([*records[0]], [[*map(itemgetter(name), records)] for name in records[0]])

    @classmethod
    def from_rows(cls, names: Sequence[str], rows: Sequence[Any]) -> "Cells":
        for index, row in enumerate(rows):
            if type(row) is not list or len(row) != len(names):
                raise InvalidInputError(
                    f"row {index} must have {len(names)} values, one for each column, got {quote(row)}"
                )
        return cls(names, [*zip(*rows, strict=True)] or [()] * len(names))

    def read(self, position: int, spec: TensorSpec) -> Array:
        return column_of(list(self.columns[position]), spec)

    def kept(self, position: int) -> Any:
        return np.fromiter(self.columns[position], object)


def column_of(cells: list[Any], spec: TensorSpec) -> Array:
    # Most columns need no conversion, and the general way costs ten times this.
    if (spec.dtype, *{*map(type, cells)}) in _NEED_NO_CONVERSION and (
        spec.dtype != "string" or "".join(cells).isascii()
    ):
        with suppress(OverflowError):
            return np.array(cells, spec.numpy_dtype)
    cells = fill_missing(cells, spec)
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
