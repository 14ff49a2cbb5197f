"""Gives a command one flag for each field of a settings class."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, TypeVar, get_origin

import typer
from pydantic import BaseModel, ByteSize
from pydantic.fields import FieldInfo

Command = TypeVar("Command", bound=Callable[..., None])


def with_flags(settings: type[BaseModel]) -> Callable[[Command], Command]:
    """The flags take the place of the command's `**flags`."""

    def decorate(command: Command) -> Command:
        *own, _ = inspect.signature(command).parameters.values()
        parameters = [*own, *(_flag(name, field) for name, field in settings.model_fields.items())]
        vars(command)["__signature__"] = inspect.Signature(parameters)
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate


def given(flags: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value not in (None, [])}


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
