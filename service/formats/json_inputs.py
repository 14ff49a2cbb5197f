"""A request's tensors, given by column (`inputs`) or by row (`instances`)."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import islice
from typing import Any

from modelpool.runtime.core.errors import InvalidInputError, quote
from modelpool.runtime.core.specs import MethodSpec, TensorSpec, Values, respelled
from modelpool.service.formats.json_reader import ARRAYS, MAX_FIELDS, OBJECTS, JsonDocument, plain
from modelpool.service.formats.tables.cells import Cells
from modelpool.service.formats.tables.columns import read_table


def read_tensors(document: JsonDocument, inputs: Any, instances: Any, method: MethodSpec) -> Values:
    if (inputs is None) == (instances is None):
        raise InvalidInputError('the body must have either "inputs" or "instances"')
    if instances is not None:
        values = _rows(document, instances, method)
    elif _is_by_name(inputs, method):
        values, fields = {}, respelled(method, document.fields(inputs, '"inputs"'))
        if method.inputs and method.inputs[0].columns and method.inputs[0].name not in fields:
            return read_table(as_table(fields), method, ())[0]
        for name, node in fields.items():
            if not (spec := method.input(name)).unused:
                values[name] = document.tensor(node, spec)
    else:
        spec = method.only_input()
        values = {spec.name: document.tensor(inputs, spec)}
    document.finish()
    method.check_complete(values)
    return values


def as_table(fields: Mapping[str, Any]) -> Cells:
    """Columns by name, or one row's values."""
    columns = [value if isinstance(value, list) else [value] for value in map(plain, fields.values())]
    if len({*map(len, columns)}) > 1:
        counts = dict(zip(fields, map(len, columns), strict=True))
        raise InvalidInputError(f"the columns must have the same number of rows, got {quote(counts)}")
    return Cells([*fields], columns)


def names_in_json(node: Any) -> list[str]:
    while isinstance(node, ARRAYS) and len(node):
        node = node[0]
    return [*islice(node, MAX_FIELDS)] if isinstance(node, OBJECTS) else []


def are_records(instances: Any, method: MethodSpec) -> bool:
    """Whether they are a table's rows, and not the rows of a matrix under its own name."""
    if not isinstance(instances, ARRAYS) or not len(instances) or not _is_by_name(instances[0], method):
        return False
    if not (columns := method.table_columns):
        return False
    return not any(spec.name in instances[0] for spec in method.inputs if spec.name not in columns)


def _is_by_name(node: Any, method: MethodSpec) -> bool:
    if not isinstance(node, OBJECTS):
        return False
    if len(specs := method.required_inputs) == 1 and specs[0].kind == "json":  # it may be that input's own object
        return specs[0].name in node.keys()  # noqa: SIM118 - the parser's own look-up is slow to fail
    return len(node) != 1 or next(iter(node)) != "b64" or "b64" in method.inputs_by_name


def _rows(document: JsonDocument, instances: Any, method: MethodSpec) -> Values:
    if not isinstance(instances, ARRAYS):
        raise InvalidInputError(f'"instances" must be a list of rows, got {quote(plain(instances))}')
    if not len(instances):
        return {spec.name: document.tensor([], spec) for spec in method.required_inputs}
    if not _is_by_name(instances[0], method):
        spec = method.only_input()
        return {spec.name: document.tensor(instances, spec)}
    columns: defaultdict[str, list[Any]] = defaultdict(list)
    for index, row in enumerate(document.items(instances, '"instances"')):
        fields = document.fields(row, f"instance {index}")
        if index and fields.keys() != columns.keys():
            raise InvalidInputError(f"instance {index} has {quote([*fields])}, but the first has {quote([*columns])}")
        for name, node in fields.items():
            columns[name].append(plain(node))
    return {name: _column(document, column, method.input(name)) for name, column in columns.items()}


def _column(document: JsonDocument, column: list[Any], spec: TensorSpec) -> Any:
    if spec.shape == () or spec.is_for_all_rows:
        if any(value != column[0] for value in column):
            raise spec.invalid("it holds for the whole request, so every instance must have the same")
        return document.tensor(column[0], spec)
    # A data frame's column is exported as [rows, 1], and its records hold single values.
    if spec.shape is not None and spec.shape[1:] == (1,) and not isinstance(column[0], list):
        column = [[value] for value in column]
    return document.tensor(column, spec)
