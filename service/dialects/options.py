"""A request's options, wherever they are given: in the path, the query or the body."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qsl

from modelpool.runtime.core.errors import InvalidInputError, quote, unknown
from modelpool.service.dialects.call import Call


def _text(value: Any) -> str | None:
    return value if isinstance(value, str) else None


def _version(value: Any) -> str | None:
    return str(value) if type(value) is int and abs(value) < 2**64 else _text(value)


def _names(value: Any) -> list[str] | None:
    return value if isinstance(value, list) and all(isinstance(name, str) for name in value) else None


def _seconds(value: Any) -> float | None:
    return float(min(value, 1e9)) if type(value) in (int, float) and value > 0 else None


def _boolean(value: Any) -> bool | None:
    return value if isinstance(value, bool) else None


# For each option: a function that gives its value, or None for a wrong one, and what was expected.
_OPTIONS: dict[str, tuple[Callable[[Any], Any], str]] = {
    "model": (_text, "a string"),
    "version": (_version, "a whole number"),
    "method": (_text, "a string"),
    "session": (lambda value: _text(value) or None, "a session's id"),
    "outputs": (_names, "a list of names"),
    "timeout": (_seconds, "a number of seconds above 0"),
    "trace": (_boolean, "true or false"),
    "truncate": (_boolean, "true or false"),
    "keep": (_names, "a list of names"),
    "extra_columns": (lambda value: value if value in ("keep", "ignore") else None, '"keep" or "ignore"'),
    "decimal": (lambda value: value if value in (".", ",") else None, '"." or ","'),
}


def set_option(call: Call, name: str, given: Any) -> None:
    if name not in _OPTIONS:
        raise InvalidInputError(
            unknown("field", name, ["inputs", "instances", "dataframe_split", "dataframe_records", *_OPTIONS])
        )
    if given is None:
        return
    read, expected = _OPTIONS[name]
    if (value := read(given)) is None:
        raise InvalidInputError(f"{quote(name)} must be {expected}, got {quote(given)}")
    if (earlier := getattr(call, name)) not in (None, value):
        raise InvalidInputError(f"{quote(name)} is given as both {quote(earlier)} and {quote(value)}")
    setattr(call, name, value)


def set_from_query(call: Call, query: bytes, skip_unknown: bool = False) -> dict[str, str]:
    """Returns the parameters that it has skipped."""
    lists: dict[str, list[str]] = {}
    skipped = {}
    for name, text in parse_qsl(query.decode(errors="replace"), keep_blank_values=True):
        if name not in _OPTIONS:
            if skip_unknown:
                skipped[name] = text
                continue
            raise InvalidInputError(unknown("query parameter", name, _OPTIONS))
        if _OPTIONS[name][0] is _names:
            lists.setdefault(name, []).extend(text.split(","))
        else:
            set_option(call, name, _typed(name, text))
    for name, names in lists.items():
        set_option(call, name, names)
    return skipped


def _typed(name: str, text: str) -> Any:
    if name == "timeout":
        with suppress(ValueError):
            return float(text)
    words = {"true": True, "1": True, "false": False, "0": False} if _OPTIONS[name][0] is _boolean else {}
    return words.get(text.lower(), text)
