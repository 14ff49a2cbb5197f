"""A function's annotations as a model's inputs, and a request's values as its arguments."""

import asyncio
import inspect
import json
import math
import re
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

import numpy as np

from modelpool.runtime.core.errors import InvalidInputError, LoadError, quote
from modelpool.runtime.core.specs import DTYPES, TensorSpec, Values
from modelpool.runtime.core.values import conform

_SCALARS = {str: "string", bytes: "bytes", int: "int64", float: "float64", bool: "bool"}
_MADE_UP = {"string": "text", "integer": 1, "number": 1.0, "boolean": True}
_DEEPEST_EXAMPLE = 6
_REMARKS = ("title", "description", "examples")


@dataclass(frozen=True)
class Parameter:
    name: str
    is_optional: bool
    spec: TensorSpec | None
    """None if its annotation is not one that an input can have."""
    convert: Callable[[Any], Any]
    is_any_array: bool = False
    example: Any = None
    make_default: Callable[[], Any] | None = None


class UserFunction:
    threads: Executor | None = None
    """Where a plain function runs, if calls overlap."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise LoadError(f"`{name}` must be a function")
        self.name, self._function = name, function
        forms = function, type(function).__call__
        yields_async = any(map(inspect.isasyncgenfunction, forms))
        self.is_async = yields_async or any(map(inspect.iscoroutinefunction, forms))
        self.yields = yields_async or any(map(inspect.isgeneratorfunction, forms))
        hints, given = get_type_hints(function, include_extras=True), inspect.signature(function).parameters.values()
        self.takes_state = (get_origin(hints.get("state")) or hints.get("state")) is dict
        self.takes_all = any(one.kind is one.VAR_KEYWORD for one in given)
        self.parameters = [
            _with_rules(one, hints.get(one.name))
            for one in given
            if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL) and not (self.takes_state and one.name == "state")
        ]

    def inputs(self, without: Sequence[str] = ()) -> list[Parameter]:
        wanted = [one for one in self.parameters if one.name not in without]
        if lost := next((one.name for one in wanted if one.spec is None), None):
            raise LoadError(
                f"the parameter {quote(lost)} of `{self.name}` is an input, so it needs an annotation: "
                "str, bytes, int, float, bool, a list of one of them, a numpy array or a pydantic model"
            )
        return wanted

    async def __call__(self, values: Values, state: dict[str, Any]) -> Any:
        """Its dict or, if it yields, its generator."""
        arguments = {}
        for one in self.parameters:
            if one.name in values:
                arguments[one.name] = one.convert(values[one.name])
            elif one.make_default:
                arguments[one.name] = one.make_default()
        if self.takes_all:
            arguments = values | arguments
        if self.takes_state:
            arguments["state"] = state
        if self.yields:
            return self._function(**arguments)
        return self.checked(await self.run(self._function, **arguments))

    async def run(self, function: Callable[..., Any], /, **arguments: Any) -> Any:
        """Calls the function itself, or a method of its generator."""
        if self.is_async:
            return await function(**arguments)
        if self.threads:
            return await _ended(self.threads.submit(_call, function, arguments))
        return function(**arguments)

    def checked(self, result: Any) -> dict[str, Any]:
        if not isinstance(result, dict):
            verb = "yield" if self.yields else "return"
            raise TypeError(f"`{self.name}` must {verb} a dict, not {type(result).__name__}")
        return result


def _call(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    try:
        return function(**arguments)
    except StopIteration as error:  # which a future of asyncio's can't carry, so its caller would wait for ever
        raise RuntimeError("the function raised StopIteration") from error


async def _ended(call: Future[Any]) -> Any:
    """A thread can't be cancelled, so a call that has begun is awaited even then. That shows the server a hung one."""
    try:
        return await asyncio.wrap_future(call)
    except asyncio.CancelledError:
        if not call.cancel():
            await asyncio.gather(asyncio.wrap_future(call), return_exceptions=True)
        raise


def _with_rules(given: inspect.Parameter, hint: Any) -> Parameter:
    """Literal, and pydantic's constraints, are enforced as FastAPI would."""
    field = given.default if type(given.default).__name__ == "FieldInfo" else None
    is_optional = given.default is not given.empty if field is None else not field.is_required()
    parameter = _parameter(given.name, hint, is_optional)
    has_rules = field is not None or re.search(r"Annotated\[|Literal\[", repr(hint))
    if not has_rules or (spec := parameter.spec) is None or spec.shape is None or (spec.kind == "json" and not field):
        return parameter
    from pydantic import TypeAdapter

    adapter = TypeAdapter(hint if field is None else Annotated[hint, field])
    if not is_optional and re.search(r"Literal\[|examples=", repr((hint, field))):
        parameter = replace(parameter, example=_stated_example(spec, adapter))
    if field and is_optional:
        parameter = replace(parameter, make_default=partial(field.get_default, call_default_factory=True))
    convert = parameter.convert
    return replace(
        parameter,
        spec=replace(spec, schema=_schema_of(adapter)),
        convert=lambda value: _checked(spec, adapter.validate_python, convert(value)),
    )


def _parameter(name: str, hint: Any, is_optional: bool) -> Parameter:
    (element, _), rank, nullable = _without_none(hint), 0, False
    while get_origin(element) in (list, Sequence) and get_args(element):
        (element, nullable), rank = _without_none(get_args(element)[0]), rank + 1
    element = type(get_args(element)[0]) if get_origin(element) is Literal else element
    if element in _SCALARS:
        spec = TensorSpec(name, _SCALARS[element], (-1,) * rank, optional=is_optional, nullable=nullable)
        return Parameter(name, is_optional, spec, _with_none if nullable else _as_python)
    if not rank and (get_origin(element) or element) is np.ndarray:
        stated = next((kind for one in get_args(element)[1:] for kind in get_args(one)), None)
        dtype = np.dtype(stated).name if stated in np.sctypeDict.values() else None
        spec = TensorSpec(name, dtype if dtype in DTYPES else "float64", None, optional=is_optional)
        return Parameter(name, is_optional, spec, _as_array, is_any_array=dtype is None)
    if hasattr(element, "model_json_schema") or element is dict or get_origin(element) is dict:
        from pydantic import TypeAdapter

        adapter = TypeAdapter(hint)
        spec = TensorSpec(
            name, "string", (-1,) if rank else (), kind="json", optional=is_optional, schema=_schema_of(adapter)
        )
        return Parameter(name, is_optional, spec, partial(_validated, spec, adapter), example=_example_for(adapter))
    return Parameter(name, is_optional, None, _as_python if hint is list else _as_it_is)


def _schema_of(adapter: Any) -> str | None:
    """Without the texts that change no caller's request."""

    def bare(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        return {key: value for key, value in pairs if key not in _REMARKS or isinstance(value, dict)}

    with suppress(TypeError, RuntimeError, ValueError):  # some types have no schema
        return json.dumps(json.loads(json.dumps(adapter.json_schema()), object_pairs_hook=bare), sort_keys=True)
    return None


def like_the_models(parameter: Parameter, own: TensorSpec | None) -> TensorSpec:
    """An array with no stated type has that of the model's input of its name, unless that would round it."""
    assert parameter.spec is not None
    is_exact = own is not None and parameter.is_any_array and own.numpy_dtype.kind not in "fV"
    return replace(parameter.spec, dtype=own.dtype) if own and is_exact else parameter.spec


def _without_none(hint: Any) -> tuple[Any, bool]:
    if get_origin(hint) is Annotated:
        return _without_none(get_args(hint)[0])
    if get_origin(hint) in (Union, UnionType) and len(others := set(get_args(hint)) - {NoneType}) == 1:
        return _without_none(others.pop())[0], True
    return hint, False


def _as_it_is(value: Any) -> Any:
    return value


def _as_python(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray) else value


def _with_none(value: Any) -> Any:
    if isinstance(value := _as_python(value), list):
        return [*map(_with_none, value)]
    return None if isinstance(value, float) and math.isnan(value) else value


def _as_array(value: Any) -> Any:
    if type(value) is np.ndarray and value.flags.writeable:
        return value
    return np.require(value, requirements="W") if isinstance(value, np.ndarray | list) else value


def _validated(spec: TensorSpec, adapter: Any, value: Any) -> Any:
    """A protocol that has only tensors sends each object as its JSON text."""
    if isinstance(value, list) and value and all(isinstance(item, str) for item in value):
        value = f"[{','.join(value)}]" if spec.shape or len(value) > 1 else value[0]
    return _checked(spec, adapter.validate_json if isinstance(value, str) else adapter.validate_python, value)


def _checked(spec: TensorSpec, validate: Callable[[Any], Any], value: Any) -> Any:
    from pydantic import ValidationError

    try:
        return validate(value)
    except ValidationError as error:
        problem = error.errors()[0]
        raise spec.invalid(f"{'.'.join(map(str, problem['loc'])) or 'it'}: {problem['msg']}") from None


def _stated_example(spec: TensorSpec, adapter: Any) -> Any:
    try:
        return conform(spec, _example_for(adapter))
    except InvalidInputError as error:
        raise LoadError(f"an example in the handler's annotations doesn't fit: {error}") from None


def _example_for(adapter: Any) -> Any:
    return _example_of(schema := adapter.json_schema(), schema.get("$defs", {}), _DEEPEST_EXAMPLE)


def _example_of(schema: dict[str, Any], definitions: dict[str, Any], depth: int) -> Any:
    if (
        stated := schema.get("examples")
        or schema.get("enum")
        or [schema[key] for key in ("default", "const") if key in schema]
    ):
        return stated[0]
    if not depth:
        return None
    if "$ref" in schema or "anyOf" in schema:
        inner = definitions[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema["anyOf"][0]
        return _example_of(inner, definitions, depth - 1)
    if (kind := schema.get("type")) == "object":
        return {name: _example_of(one, definitions, depth - 1) for name, one in schema.get("properties", {}).items()}
    if kind == "array":
        return [_example_of(schema.get("items", {}), definitions, depth - 1)] * max(1, schema.get("minItems", 1))
    dates = {"date": "2024-01-31", "date-time": "2024-01-31T12:00:00"}
    return schema.get("minimum", dates.get(schema.get("format", "")) or _MADE_UP.get(kind or ""))
