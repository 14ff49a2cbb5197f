"""Which JSON Schemas the engine can hold an answer to. It would pass over a keyword that it doesn't know."""

import json
from typing import Any

from modelpool.runtime.core.errors import InvalidInputError, TooLargeError, quote

MAX_BYTES, _DEEPEST, _LARGEST_COUNT = 32 * 1024, 32, 4096
_FORMATS = ("date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_NAMED, _LISTED = ("properties", "$defs", "definitions"), ("anyOf", "prefixItems")
_SINGLE = ("items", "additionalProperties")
_ENFORCED = {*_NAMED, *_LISTED, *_SINGLE, "type", "enum", "const", "required", "$ref", "pattern", "format"}
_ENFORCED |= {
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "minItems",
    "maxItems",
    "minLength",
    "maxLength",
}
_REMARKS = {"title", "description", "default", "examples", "deprecated", "$schema", "$id", "$comment"}


def checked_schema(schema: Any) -> Any:
    """A protocol that has only tensors sends it as its JSON text."""
    try:
        schema = json.loads(text) if isinstance(text := schema[0] if type(schema) is list else schema, str) else schema
    except (ValueError, IndexError):
        schema = None
    if not isinstance(schema, dict):
        raise InvalidInputError("the JSON Schema must be an object")
    _check(schema, _DEEPEST)
    if len(json.dumps(schema)) > MAX_BYTES:
        raise TooLargeError(f"the JSON Schema is over the limit of {MAX_BYTES} bytes")
    return schema


def _check(schema: Any, depth: int) -> None:
    if not depth:
        raise TooLargeError(f"the JSON Schema is nested over {_DEEPEST} deep")
    for keyword, value in schema.items() if isinstance(schema, dict) else ():
        if keyword not in _ENFORCED and keyword not in _REMARKS:
            raise InvalidInputError(f"the engine can't enforce {quote(keyword)} in a JSON Schema; leave it out")
        if keyword == "format" and value not in _FORMATS:
            raise InvalidInputError(f"the engine can't enforce the format {quote(value)} in a JSON Schema")
        if keyword.endswith("Length") and schema.keys() & {"pattern", "format"}:
            raise InvalidInputError(f"in a JSON Schema, the engine can't enforce {quote(keyword)} beside a pattern")
        if keyword.endswith(("Length", "Items")) and type(value) in (int, float) and value > _LARGEST_COUNT:
            raise TooLargeError(f"{quote(keyword)} in the JSON Schema is over the limit of {_LARGEST_COUNT}")
        if keyword in (*_NAMED, *_LISTED, *_SINGLE):
            is_named = keyword in _NAMED and isinstance(value, dict)
            for inner in value.values() if is_named else value if isinstance(value, list) else [value]:
                _check(inner, depth - 1)
