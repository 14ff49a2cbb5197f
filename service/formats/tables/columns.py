"""Matches a table's columns to a model's inputs, by name."""

import difflib
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, Protocol

import numpy as np

from modelpool.runtime.core.errors import InvalidInputError, quote
from modelpool.runtime.core.specs import Array, MethodSpec, TensorSpec, Values, folded

_PANDAS_INDEX = re.compile(r"|unnamed:_\d+|__index_level_\d+__")
_MOST_NAMES, _LONGEST_COMPARED = 50, 64


class Table(Protocol):
    names: Sequence[str]
    indexes: Sequence[Any]
    """The columns that pandas made of its index."""

    def read(self, position: int, spec: TensorSpec) -> Array:
        """One column, in the spec's type."""

    def kept(self, position: int) -> Any:
        """One column, unconverted, to be copied to the reply."""


def read_table(
    table: Table, method: MethodSpec, keep: Sequence[str], skip_unknown: bool = False
) -> tuple[Values, Values]:
    """The model's inputs, and the columns to keep."""
    if not (specs := method.table_columns):
        raise InvalidInputError(
            "the model's inputs are not columns, so it takes no table; if it has one input of shape [rows, features], "
            "name its `columns` in its settings file"
        )
    if keep and (clashes := set(keep) & method.outputs_by_name.keys()):
        raise InvalidInputError(
            f"the column {quote(min(clashes))} can't be kept, since an output has that name; rename it"
        )
    places = {name: place for place, name in enumerate(table.names)}
    if [*specs] == ["X"] and specs["X"].nullable and len(others := places.keys() - {*keep, *table.indexes}) == 1:
        places = _match(table, {(name := others.pop()): specs["X"]}, keep, skip_unknown)  # the model names no column
        places["X"] = places[name]
    elif keep or len(places) < len(table.names) or places.keys() != specs.keys():
        places = _match(table, specs, keep, skip_unknown)
    columns = {
        name: table.read(places[name], spec) for name, spec in specs.items() if name in places and not spec.unused
    }
    if (first := method.inputs[0]).columns:
        inputs = {first.name: np.stack([*columns.values()], 1)}
    else:
        inputs = {
            name: one[:, None] if one.ndim < len(specs[name].shape or ()) else one for name, one in columns.items()
        }
    return inputs, {name: table.kept(places[name]) for name in keep}


def unread_columns(table: Table, method: MethodSpec, keep: Sequence[str]) -> list[str]:
    wanted = [name for name, spec in method.table_columns.items() if not spec.unused]
    taken = {place for _, place in _places(table.names, dict.fromkeys((*wanted, *keep)))}
    return [name for place, name in enumerate(table.names) if place not in taken and name not in table.indexes]


def _match(table: Table, specs: dict[str, TensorSpec], keep: Sequence[str], skip_unknown: bool) -> dict[str, int]:
    """The place of each column that is wanted and there."""
    places = dict(_places(table.names, dict.fromkeys((*specs, *keep))))
    if lost := [name for name in keep if name not in places]:
        raise InvalidInputError(f'"keep": the table has no {columns_named(lost, table.names)}')
    taken = set(places.values())
    absent = [name for name, spec in specs.items() if name not in places and not spec.optional]
    extra = [
        name
        for place, name in enumerate(() if skip_unknown else table.names)
        if place not in taken and name not in table.indexes and not _PANDAS_INDEX.fullmatch(folded(name))
    ]
    problems = [f"the table has no {columns_named(absent)}"] if absent else []
    if extra:
        advice = 'to get a column such as an id back, name it in "keep"'
        problems.append(f"unknown {columns_named(extra, absent)}; {advice}")
    if problems:
        raise InvalidInputError("; ".join(problems))
    return places


def columns_named(names: Sequence[str], meant: Iterable[str] = ()) -> str:
    """Names for a message, each with the one among `meant` that it may be a misspelling of."""
    known, listed = {folded(name): name for name in islice(meant, _MOST_NAMES)}, []
    for name in names[:_MOST_NAMES]:
        near = difflib.get_close_matches(folded(name)[:_LONGEST_COMPARED], known, n=1)
        listed.append(quote(name) + "".join(f" (did you mean {quote(known[one])}?)" for one in near))
    more = f" and {len(names) - _MOST_NAMES} more" * (len(names) > _MOST_NAMES)
    return f"column{'s' * (len(names) > 1)} {', '.join(listed)}{more}"


def with_numbered_columns(method: MethodSpec) -> MethodSpec:
    """Numbers the unnamed features of a matrix input, so that it can take a table with no header."""
    if method.table_columns or len(method.required_inputs) != 1:
        return method
    spec = method.only_input()
    if spec.kind != "tensor" or spec.numpy_dtype.hasobject or len(shape := spec.shape or ()) != 2 or shape[1] < 1:
        return method
    return replace(method, inputs=(replace(spec, columns=tuple(f"feature {at}" for at in range(shape[1]))),))


def cell_error(row: int, spec: TensorSpec, problem: str) -> InvalidInputError:
    return InvalidInputError(f"row {row}, column {quote(spec.name)}: {problem}")


def fill_missing(cells: list[Any], spec: TensorSpec) -> list[Any]:
    """None is a missing value. It becomes NaN among floats, and is refused where the type has no such thing."""
    if None not in cells or (spec.nullable and spec.dtype == "string"):
        return cells
    if spec.numpy_dtype.kind not in "fV":
        raise cell_error(cells.index(None), spec, f"the model can't take a missing {spec.dtype}")
    return [np.nan if cell is None else cell for cell in cells]


def _places(names: Sequence[str], wanted: Collection[str]) -> Iterator[tuple[str, int]]:
    """An exact name wins over one that differs in case or spacing."""
    by_folded_name: dict[str, list[int]] = {}
    for place, name in enumerate(names):
        by_folded_name.setdefault(folded(name), []).append(place)
    for name in wanted:
        near = by_folded_name.get(folded(name), [])
        found = [at for at in near if names[at] == name] or [at for at in near if names[at] not in wanted]
        if len(found) > 1:
            raise InvalidInputError(
                f"the table has the column {quote(name)} twice: {quote([names[at] for at in found])}"
            )
        if found:
            yield name, found[0]
