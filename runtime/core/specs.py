"""What a model's methods take and give."""

import json
import math
import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from modelpool.runtime.core.errors import InvalidInputError, LoadError, ShapeError, TooLargeError, quote, unknown

if TYPE_CHECKING:
    from modelpool.runtime.core.state_tensors import StateTensor

Array: TypeAlias = NDArray[Any]
Values: TypeAlias = dict[str, Any]
"""Arrays by name. A sequence is a list of arrays, a map is a dict, and records are a list of dicts."""
Kind: TypeAlias = Literal["tensor", "sequence", "map", "records", "json"]

DEFAULT_METHOD = "forward"
PARAMS = "\0params"
"""Among an engine's inputs: a request's own values for the method's `params`."""
UNSEEN = "\0unseen"
"""Among its outputs: for each row and each of the method's `categorical` columns, whether the value is new to it."""
MAX_RANK = 32
# An empty tensor costs no bytes to send, yet its other axes still size the work and the reply.
MAX_EMPTY_EXTENT = 2**20


DTYPES = (
    *("float16", "bfloat16", "float32", "float64", "bool", "string"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
)


def folded(name: str) -> str:
    """A column's name, whatever its case and spacing. LightGBM writes underscores for the spaces in one."""
    return "_".join(unicodedata.normalize("NFC", name).casefold().split())


def checked_dtype(name: str, dtype: str) -> str:
    if dtype not in DTYPES:
        raise LoadError(f"{quote(name)} has the type {dtype}, which can't be an input or output")
    return dtype


def numpy_dtype(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        import ml_dtypes  # takes most of a second, so only models that need it pay

        bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
        return bfloat16
    return np.dtype(object if name in ("string", "bytes") else name)


@dataclass(frozen=True)
class TensorSpec:
    """One input or output. In `shape`, -1 is an axis of any size; None means that even the rank is unknown."""

    name: str
    dtype: str
    shape: tuple[int, ...] | None
    axes: tuple[str | None, ...] | None = None
    kind: Kind = "tensor"
    optional: bool = False
    key_dtype: str | None = None
    """For a map or records, the keys' type."""
    classes: tuple[int | str, ...] | None = None
    """For records from a classifier, the keys in the order of the tensor form's columns."""
    max_shape: tuple[int, ...] | None = None
    """The largest size of each axis, or -1 where there is no bound."""
    constant: bool | int | float | str | None = None
    """For a scalar argument that the export has fixed, its value."""
    nullable: bool = False
    """For a table's column: None is a missing value, and a column of numbers takes booleans as 0 and 1."""
    unused: bool = False
    """For a column that the model drops. Whatever is sent for it is passed over."""
    if_absent: float | str | None = None
    """For an optional column: what stands for it in a row that lacks it."""
    schema: str | None = None
    """For a handler's input that has rules or fields of its own, its JSON Schema."""
    untyped: bool = False
    """For a column whose type nothing states. Booleans stay booleans, and numbers stay numbers."""
    empty_cell: Literal["missing", "text", "either"] = "missing"
    """What a CSV's empty cell means. A model may know "" as a category."""
    columns: tuple[str, ...] | None = None
    """For an input of [rows, features], the features' names, if its settings give them."""
    stored_type: str | None = field(default=None, compare=False)
    """For a column whose type in the model is not that in which it is sent, such as a date."""
    categories: tuple[Any, ...] | None = field(default=None, compare=False)
    is_for_all_rows: bool = False
    """For a list that every row gets whole, such as the labels to choose from."""

    @cached_property
    def numpy_dtype(self) -> np.dtype[Any]:
        return numpy_dtype(self.dtype)

    @property
    def tensor_shape(self) -> tuple[int, ...] | None:
        """The shape of what `as_tensor` gives."""
        return self.shape if self.classes is None else (-1, len(self.classes))

    def invalid(self, problem: str) -> InvalidInputError:
        return InvalidInputError(f"input {quote(self.name)}: {problem}")

    def type_advice(self, value: object) -> str:
        """The end of a message about a value of the wrong type, if the model may have been fitted on that type."""
        is_date = self.nullable and isinstance(value, str | date) and re.match(r"\d{4}-\d\d-\d\d", str(value))
        if not is_date and not self.untyped:
            return ""
        line = f"column_types = {{ {quote(self.name)} = {quote('datetime' if is_date else 'string')} }}"
        return f"; if the model was fitted on such values, state the type in its settings file, as in {line}"

    def check_shape(self, shape: tuple[int, ...]) -> None:
        if 0 in shape and math.prod(filter(None, shape)) > MAX_EMPTY_EXTENT:
            raise TooLargeError(f"input {quote(self.name)}: an empty tensor's other axes are over {MAX_EMPTY_EXTENT}")
        if self.shape is None:
            return
        if self.max_shape and any(0 <= most < got for most, got in zip(self.max_shape, shape, strict=False)):
            raise self.invalid(f"expected a shape of at most {list(self.max_shape)}, got {list(shape)}")
        if len(shape) == len(self.shape):
            for expected, got in zip(self.shape, shape):  # noqa: B905 - lengths are equal, and this path is hot
                if expected != got and expected != -1:
                    break
            else:
                return
        raise ShapeError(f"input {quote(self.name)}: expected shape {list(self.shape)}, got {list(shape)}")

    def as_tensor(self, value: Any) -> Array:
        """An output as one array, for formats that hold nothing else. Records become [rows, classes]."""
        if isinstance(value, np.ndarray):
            return value
        if self.kind == "json":  # each of a list's items, or else the whole, as its JSON text
            texts = [json.dumps(item, ensure_ascii=False) for item in (value if isinstance(value, list) else [value])]
            return np.array(texts, object).reshape(-1 if isinstance(value, list) else ())
        if self.kind == "records" and self.classes is not None:
            rows = [[record[key] for key in self.classes] for record in value]
            return np.array(rows, self.numpy_dtype).reshape(len(rows), len(self.classes))
        what = "empty" if value is None else f"a {self.kind}"
        raise InvalidInputError(f"output {quote(self.name)} is {what}, not a tensor; ask /predict for it as JSON")


@dataclass(frozen=True)
class MethodSpec:
    """A named entry point of a model."""

    name: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    planned_bytes: int | None = None
    is_open_ended: bool = False
    """Whether a run may give other outputs, or other types, than those listed, as a user's own code may."""
    categorical: tuple[str, ...] = ()
    """The columns whose categories it knows."""
    params: tuple[str, ...] = ()
    """Those of its MLflow signature."""
    streams: bool = False
    """Whether it can give its answer in several results, as they come."""
    lists_results: bool = False
    """Whether those results make no whole, so that a caller who takes no stream gets a list of them."""
    keeps_state: bool = False
    """Whether it remembers earlier runs, and so needs a session."""
    state: tuple["StateTensor", ...] = ()
    """Those of its inputs that a session supplies."""
    is_for_its_task: bool = False
    """Whether its inputs are the engine's own business, so that only the task may call it."""

    @cached_property
    def inputs_by_name(self) -> dict[str, TensorSpec]:
        return {spec.name: spec for spec in self.inputs}

    @cached_property
    def outputs_by_name(self) -> dict[str, TensorSpec]:
        return {spec.name: spec for spec in self.outputs}

    @cached_property
    def required_inputs(self) -> tuple[TensorSpec, ...]:
        return tuple(spec for spec in self.inputs if not spec.optional)

    @cached_property
    def required_names(self) -> frozenset[str]:
        return frozenset(spec.name for spec in self.required_inputs)

    @cached_property
    def output_names(self) -> tuple[str, ...]:
        return tuple(self.outputs_by_name)

    @cached_property
    def takes_rows(self) -> bool:
        """Whether every input and output has a first axis of any size."""
        shapes = [spec.tensor_shape for spec in (*self.inputs, *self.outputs)]
        return all(shape and shape[0] == -1 for shape in shapes)

    @cached_property
    def table_columns(self) -> dict[str, TensorSpec]:
        """The columns of a table that it takes. Empty if it takes none."""
        if self.inputs and (first := self.inputs[0]).columns:
            return {name: TensorSpec(name, first.dtype, (-1,), nullable=first.nullable) for name in first.columns}
        specs = {
            one.name: one for one in self.inputs if not (one.optional and (one.shape == () or one.is_for_all_rows))
        }
        return specs if all(one.kind == "tensor" and one.shape in ((-1,), (-1, 1)) for one in specs.values()) else {}

    def input(self, name: str) -> TensorSpec:
        if spec := self.inputs_by_name.get(name):
            return spec
        raise InvalidInputError(unknown("input", name, self.inputs_by_name))

    def output(self, name: str) -> TensorSpec:
        if (spec := self.outputs_by_name.get(name)) and (spec.classes or not self.is_open_ended):
            return spec
        if self.is_open_ended:
            return TensorSpec(name, "string", None, kind="json")
        raise InvalidInputError(unknown("output", name, self.outputs_by_name))

    def only_input(self) -> TensorSpec:
        """The input that an unnamed array is meant for."""
        candidates = self.required_inputs or self.inputs
        if len(candidates) == 1:
            return candidates[0]
        names = quote([spec.name for spec in candidates])
        takes = f"{len(candidates)} inputs" if self.required_inputs else "any of these"
        raise InvalidInputError(f"got one unnamed array, but the model takes {takes} by name: {names}")

    def check_complete(self, given: Collection[str]) -> None:
        for spec in self.required_inputs:
            if spec.name not in given:
                shape = "" if spec.shape is None else f" of shape {list(spec.shape)}"
                raise spec.invalid(f"missing; expected {spec.dtype}{shape}")

    def select_outputs(self, names: Sequence[str] | None) -> tuple[str, ...]:
        """The outputs to compute: those named, once each, or else all."""
        if not names:
            return () if self.is_open_ended else self.output_names
        return tuple({self.output(name).name: None for name in names})


def respelled(method: MethodSpec, given: Mapping[str, Any]) -> Mapping[str, Any]:
    """The inputs, with a table's columns under the model's own spelling of their names."""
    if given.keys() <= method.inputs_by_name.keys():
        return given
    values = dict(given)
    absent = [spec.name for spec in method.inputs if spec.nullable and spec.name not in given]
    spellings = [*map(folded, absent)]
    for name in (name for name in given if isinstance(name, str) and name not in method.inputs_by_name):
        if spellings.count(spelling := folded(name)) == 1:
            if (own := absent[spellings.index(spelling)]) in values:
                raise InvalidInputError(f"the column {quote(own)} is given twice, once as {quote(name)}")
            values[own] = values.pop(name)
    return values
