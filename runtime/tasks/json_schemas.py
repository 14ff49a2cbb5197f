"""Which JSON Schemas the engine can hold an answer to. It would pass over the other keywords without a word."""

import json
from typing import Any

from modelpool.runtime.core.errors import InvalidInputError, TooLargeError, quote

MAX_BYTES, _DEEPEST, _LARGEST_COUNT = 32 * 1024, 32, 4096
_STRING_RULES, _MOST_STRING_RULES = ("minLength", "maxLength", "pattern"), 32  # each takes seconds to compile
_FORMATS = ("date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_NAMED, _LISTED = ("properties", "$defs", "definitions"), ("anyOf", "prefixItems")
_SINGLE = ("items", "additionalProperties")
_CHOICES = ("$ref", "anyOf", "enum", "const")
# Its bounds on a float give wrong numbers, and some that are not JSON.
_BY_TYPE = {
    "integer": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"},
    "string": {"minLength", "maxLength"},
    "array": {"items", "prefixItems", "minItems", "maxItems"},
    "object": {"properties", "required", "additionalProperties"},
}
_REMARKS = {"title", "description", "default", "examples", "deprecated", "$schema", "$id", "$comment"}
_ANYWHERE = {*_REMARKS, "type", "$defs", "definitions"}


def checked_schema(schema: Any) -> Any:
    """A protocol that has only tensors sends it as its JSON text."""
    try:
        schema = json.loads(text) if isinstance(text := schema[0] if type(schema) is list else schema, str) else schema
    except (ValueError, IndexError):
        schema = None
    if not isinstance(schema, dict):
        raise InvalidInputError("the JSON Schema must be an object")
    if schema.get("$ref") == "#":
        raise InvalidInputError("the JSON Schema is only a reference to itself")
    _check(schema, _DEEPEST, rules := set[str]())
    if len(rules) > _MOST_STRING_RULES:
        raise TooLargeError(f"the JSON Schema is over the limit of {_MOST_STRING_RULES} different lengths and patterns")
    if len(json.dumps(schema)) > MAX_BYTES:
        raise TooLargeError(f"the JSON Schema is over the limit of {MAX_BYTES} bytes")
    return schema


def _check(schema: Any, depth: int, string_rules: set[str]) -> None:
    if not depth:
        raise TooLargeError(f"the JSON Schema is nested over {_DEEPEST} deep")
    if not isinstance(schema, dict):
        return
    if others := schema.keys() - _enforced_in(schema) - _ANYWHERE:
        raise InvalidInputError(
            f"the engine can't enforce {quote(min(others))} in this part of the JSON Schema: {quote(schema)}"
        )
    if schema.get("format", _FORMATS[0]) not in _FORMATS:
        raise InvalidInputError(f"the engine can't enforce the format {quote(schema['format'])} in a JSON Schema")
    if schema.keys() & _STRING_RULES:
        string_rules.add(repr([*map(schema.get, _STRING_RULES)]))
    required, named = schema.get("required", []), schema.get("properties")
    if not isinstance(required, list) or any(
        name not in ([*named] if type(named) is dict else []) for name in required
    ):
        raise InvalidInputError('in a JSON Schema, each "required" name must be one of its "properties"')
    for keyword, value in schema.items():
        if keyword.endswith(("Length", "Items")) and type(value) in (int, float) and value > _LARGEST_COUNT:
            raise TooLargeError(f"{quote(keyword)} in the JSON Schema is over the limit of {_LARGEST_COUNT}")
        if keyword in (*_NAMED, *_LISTED, *_SINGLE):
            is_named = keyword in _NAMED and isinstance(value, dict)
            for inner in value.values() if is_named else value if isinstance(value, list) else [value]:
                _check(inner, depth - 1, string_rules)


def _enforced_in(schema: dict[str, Any]) -> set[str]:
    """The engine follows only one kind of rule in each part."""
    kind = schema.get("type", "object" if "properties" in schema else None)
    alone = (*_CHOICES, *["format", "pattern"] * (kind == "string"))
    return (
        {keyword}
        if (keyword := next((one for one in alone if one in schema), None))
        else _BY_TYPE.get(str(kind), set())
    )
