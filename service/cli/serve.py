"""`modelpool serve`, whose flags are made from the settings' fields."""

import inspect
from typing import Annotated, Any, get_origin

import typer
from pydantic import ByteSize
from pydantic.fields import FieldInfo

from modelpool.service.settings import Settings, read_settings

_SOURCES = typer.Argument(
    metavar="SOURCE",
    help="A model file, a folder or hf://ORG/REPO/PATH, each with an optional NAME=. Default: the demo model.",
)


def serve(sources: list[str] | None = None, **flags: Any) -> None:
    """Serve models over HTTP. Each flag is also a variable: --max-body is MODELPOOL_MAX_BODY."""
    settings = read_settings(**{name: value for name, value in flags.items() if value not in (None, [])})
    from modelpool.service import server

    server.serve(sources or [], settings)


def _flag(name: str, field: FieldInfo) -> inspect.Parameter:
    """Values stay text, so that a flag and a variable are read by the same rules."""
    default = field.default.human_readable() if isinstance(field.default, ByteSize) else field.default
    shown = str(default) if field.default_factory is None and default not in (None, False, "", ()) else False
    if field.annotation is bool:
        annotation: Any = Annotated[bool | None, typer.Option(help=field.description, show_default=False)]
    else:
        kind = list[str] | None if get_origin(field.annotation) is tuple else str | None
        annotation = Annotated[kind, typer.Option(help=field.description, show_default=shown, metavar="VALUE")]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


_PARAMETERS = [
    inspect.Parameter(
        "sources", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[list[str] | None, _SOURCES]
    ),
    *(_flag(name, field) for name, field in Settings.model_fields.items()),
]
vars(serve)["__signature__"] = inspect.Signature(_PARAMETERS)
serve.__annotations__ = {parameter.name: parameter.annotation for parameter in _PARAMETERS}
