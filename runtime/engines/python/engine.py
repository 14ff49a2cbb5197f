"""A handler inside a worker."""

import importlib.util
import inspect
import pickle
import sys
import traceback
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from time import perf_counter
from typing import Any

from modelpool.runtime.core.errors import InvalidInputError, LoadError, ModelpoolError, TooLargeError, quote
from modelpool.runtime.core.specs import MethodSpec, Values
from modelpool.runtime.core.values import conform_all
from modelpool.runtime.engines.python.parameters import UserFunction, like_the_models
from modelpool.runtime.engines.python.protocol import ANSWER, CARRIED, FOR_THE_MODEL, HandlerFailedError, Outline
from modelpool.runtime.engines.python.results import as_outputs
from modelpool.runtime.system.memory import trim_allocator
from modelpool.runtime.workers.journal import Journal

_LONGEST_MESSAGE = 1000


class _MisfitError(TypeError):
    """The handler doesn't fit its model."""


class HostedHandler:
    def __init__(self, copy: Path, home: Path, methods: Sequence[MethodSpec], journal: int) -> None:
        """`methods` are the model's, the likeliest first, if there is a model."""
        self._copy, self._methods, self._journal = copy, methods, Journal(journal)
        self.shrink = trim_allocator
        try:
            module = _import(copy, home)
            wanted = ("before", "after") if methods else ("before", "predict", "after")
            self._functions = {name: UserFunction(name, module[name]) for name in wanted if name in module}
            if not self._functions or not (methods or "predict" in module):
                raise LoadError(f"it defines no {'`before` or `after`' if methods else '`predict`'}")
            # It may also be a library's, as in `from joblib import load`.
            owner = Path(getattr(inspect.getmodule(module.get("load")), "__file__", None) or "")
            if owner.is_relative_to(home) and "site-packages" not in owner.relative_to(home).parts:
                module["load"](home)
            self._outline = self._make_outline()
        except ModelpoolError as error:
            raise LoadError(f"{copy.name}: {error}") from None
        except BaseException as error:  # noqa: BLE001 - even `sys.exit`
            traceback.print_exc()
            raise LoadError(self._summary(error)) from None

    def outline(self) -> Outline:
        return self._outline

    def run(self, calls: Sequence[tuple[str, Values]]) -> None:
        self._journal.rewind()
        for index, (name, values) in enumerate(calls):
            if index and self._journal.is_asked_to_stop():
                return
            started = perf_counter()
            self._journal.write((started, self._attempt(name, values), perf_counter()))

    def _attempt(self, name: str, values: Values) -> Values | Exception:
        try:
            return self._call(name, values)
        except (InvalidInputError, TooLargeError) as error:
            return error
        except BaseException as error:  # noqa: BLE001 - even `sys.exit`
            if isinstance(error, ValueError):
                return InvalidInputError(str(error)[:_LONGEST_MESSAGE].encode(errors="backslashreplace").decode())
            is_for_any_input = isinstance(error, NameError | ImportError | SyntaxError | _MisfitError)
            return HandlerFailedError(
                traceback.format_exc(), self._summary(error), is_for_any_input, isinstance(error, LookupError)
            )

    def _call(self, name: str, values: Values) -> Values:
        functions = self._functions
        if name == "predict":
            for function in functions.values():
                values = values | (result := function(values))
            return {ANSWER: as_outputs(result)}
        if name == "before":
            return self._for_the_model(functions[name](values))
        outputs = values.pop(FOR_THE_MODEL)
        carried = pickle.loads(values.pop(CARRIED)) if CARRIED in values else {}
        values = values | carried | outputs
        if lost := [one.name for one in functions[name].parameters if one.name not in values and not one.is_optional]:
            raise _MisfitError(f"`after` takes {quote(lost[0])}, which neither `before` nor the model gives")
        return {ANSWER: as_outputs(functions[name](values))}

    def _for_the_model(self, result: dict[str, Any]) -> Values:
        for method in self._methods:
            if all(spec.name in result for spec in method.required_inputs):
                break
        else:
            raise _MisfitError(
                f"`before` gives {quote([*result])}, and the model takes {quote([*self._methods[0].inputs_by_name])}"
            )
        try:
            inputs = conform_all(method, {name: result[name] for name in method.inputs_by_name if name in result})
        except InvalidInputError as error:
            raise InvalidInputError(f"what `before` made of it doesn't fit the model: {error}") from None
        reads = self._outline.after_reads
        carried = result if reads is None else {name: result[name] for name in reads if name in result}
        return {FOR_THE_MODEL: (method.name, inputs)} | ({CARRIED: pickle.dumps(carried, 5)} if carried else {})

    def _make_outline(self) -> Outline:
        first, after = next(iter(self._functions.values())), self._functions.get("after")
        reads = frozenset(one.name for one in after.parameters) if after else frozenset()
        own, given, method = {spec.name: spec for one in self._methods for spec in one.inputs}, [], None
        if first is after:
            method = max(self._methods, key=lambda one: len(reads.intersection(one.output_names)))
            given = [*method.inputs_by_name, *method.output_names]
            if not first.takes_all and reads.isdisjoint(method.output_names):
                raise LoadError(f"`after` takes none of the model's outputs, which are {quote(method.output_names)}")
        parameters = first.inputs(given)
        inputs = (*(method.inputs if method else ()), *(like_the_models(one, own.get(one.name)) for one in parameters))
        examples = {one.name: one.example for one in parameters if one.example is not None and not one.is_optional}
        takes_all = after is not None and after.takes_all
        return Outline(
            tuple(self._functions), inputs, examples, method.name if method else None, None if takes_all else reads
        )

    def _summary(self, error: BaseException) -> str:
        """The user's file and line, and what went wrong there."""
        frames = [(one.filename, one.lineno) for one in traceback.extract_tb(error.__traceback__)]
        frames += [(error.filename or "", error.lineno)] if isinstance(error, SyntaxError) else []
        own = [
            f"{Path(file).name}, line {line}" for file, line in frames if Path(file).is_relative_to(self._copy.parent)
        ]
        message = error.msg if isinstance(error, SyntaxError) else str(error)
        return f"{(own or [self._copy.name])[-1]}: {type(error).__name__}: {message[:_LONGEST_MESSAGE]}"


class _CopyFinder:
    """Modules are read from copies that can't change, and are told their own files' places, to find data by."""

    def __init__(self, copies: Path, home: Path) -> None:
        self._copies, self._home = copies, home

    def find_spec(self, name: str, path: Sequence[str] | None, _: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, [str(self._copies)] if path is None else path)
        if spec is None or not Path(spec.origin or "").is_relative_to(self._copies):
            return None
        spec.origin = str(self._home / Path(spec.origin or "").relative_to(self._copies))
        return spec


def _import(copy: Path, home: Path) -> Mapping[str, Any]:
    sys.dont_write_bytecode = True
    sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")  # type: ignore[union-attr]
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _CopyFinder(copy.parent, home))
    sys.path += [str(copy.parent), str(home)]
    loader = SourceFileLoader("handler", str(copy))
    sys.modules["handler"] = module = importlib.util.module_from_spec(ModuleSpec("handler", loader))
    module.__file__ = str(home / copy.name)
    loader.exec_module(module)
    return vars(module)
