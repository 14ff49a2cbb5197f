"""Runs a user's `handler.py`. One method takes a request all the way, where it can, and each function is one too."""

import asyncio
import importlib.util
import inspect
import os
import pickle
import sys
import traceback
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.machinery import SourceFileLoader
from pathlib import Path
from time import perf_counter
from typing import Any

from modelpool.runtime.core.errors import (
    EngineError,
    HandlerFailedError,
    InvalidInputError,
    LoadError,
    ModelpoolError,
    TooLargeError,
    quote,
)
from modelpool.runtime.core.phases import Phases
from modelpool.runtime.core.specs import MethodSpec, Values
from modelpool.runtime.core.tracing import Operator, Profile
from modelpool.runtime.core.values import conform_all, only_asked
from modelpool.runtime.engines import choose_engine
from modelpool.runtime.engines.contract import HandlerSignature, LoadOptions, Model, WorkerModel
from modelpool.runtime.engines.python.generators import Generators
from modelpool.runtime.engines.python.parameters import UserFunction, like_the_models
from modelpool.runtime.engines.python.protocol import CARRIED, CLOSE, FOR_THE_MODEL, METHOD, NEXT, STATE, STREAM
from modelpool.runtime.engines.python.results import as_outputs

_FUNCTIONS = ("before", "predict", "after")
_LONGEST_MESSAGE = 1000


class _MisfitError(TypeError):
    """The handler doesn't fit its model."""


def load(source: Path, options: LoadOptions, phases: Phases) -> "Handler":
    try:
        with phases("import"):
            return Handler(source, options.wraps, _own_copy(options), options.concurrency)
    except ModelpoolError as error:
        raise LoadError(f"{source.name}: {error}") from None
    except BaseException as error:  # even `sys.exit`
        traceback.print_exc()
        raise LoadError(_summary(error, source)) from error


def _own_copy(options: LoadOptions) -> Model | None:
    if options.wrapped_file is None:
        return None
    engine = choose_engine(options.wrapped_file, None).import_module()
    return engine.load(options.wrapped_file, options, Phases())


class Handler(WorkerModel):
    handler: HandlerSignature
    step_ends: dict[str, float]
    may_wait = True
    keeps_no_state = True  # a handler's variables are meant to last, so there is nothing to check

    def __init__(self, path: Path, wrapped: Sequence[MethodSpec], model: Model | None, concurrency: int) -> None:
        self.loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self.loop)  # since the module may make clients for it as it is imported
        self._path, self._wrapped, self._model, module = path, wrapped, model, _import(path)
        self._runner = model.runner() if model else None
        self._functions = {name: UserFunction(name, module[name]) for name in _FUNCTIONS if name in module}
        if not self._functions or ("predict" in module) == bool(wrapped):
            own = [name for name, value in module.items() if getattr(value, "__module__", None) == "handler"]
            raise LoadError(
                f"it has {'a' if wrapped else 'no'} model beside it, and defines {quote(own) if own else 'nothing'}; "
                "a handler defines `before` or `after` around a model, or `predict` in place of one"
            )
        *_, last = self._functions.values()
        if early := [
            name for name, one in self._functions.items() if one.yields and (one is not last or name == "before")
        ]:
            raise LoadError(f"`{early[0]}` yields, which only the last of `predict` and `after` may")
        self._generators, self.has_one_worker = Generators(last), last.yields
        # It may also be a library's, as in `from joblib import load`.
        if Path(getattr(inspect.getmodule(module.get("load")), "__file__", None) or "").is_relative_to(path.parent):
            loaded = module["load"](path.parent)
            if inspect.isawaitable(loaded):
                self.loop.run_until_complete(loaded)
        self.handler = self._signature()
        if self.handler.is_async or concurrency > 1:
            threads = ThreadPoolExecutor(concurrency)
            for function in self._functions.values():
                function.threads = threads
        names = [*self._functions] * bool(wrapped) + [METHOD] * self.handler.answers_alone
        self.methods = {name: MethodSpec(name, self.handler.inputs, (), is_open_ended=True) for name in names}

    def plan(self, method: str) -> list[Operator]:
        return [Operator("Python", name, preferred_compute_unit="cpu") for name in self._functions]

    def trace(self, method: str, inputs: Values, outputs: Sequence[str]) -> tuple[Values, Profile]:
        raise NotImplementedError("a handler is timed as a step, and has no operators")

    def run(self, method: str, inputs: Values, outputs: Sequence[str]) -> Values:
        """For calls that don't overlap. Those never wait for the loop, so they need none."""
        self.step_ends = {}
        try:
            self.call(method, inputs, outputs, self.step_ends).send(None)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
        raise AssertionError

    async def call(self, method: str, inputs: Values, outputs: Sequence[str], ends: dict[str, float]) -> Values:
        """It notes in `ends` when each step ends."""
        try:
            return await self._dispatch(method, inputs, outputs, ends)
        except (InvalidInputError, TooLargeError, EngineError):
            raise
        except ValueError as error:
            raise InvalidInputError(str(error)[:_LONGEST_MESSAGE].encode(errors="backslashreplace").decode()) from None
        except BaseException as error:  # noqa: BLE001 - even `sys.exit`
            is_for_any_input = isinstance(error, NameError | ImportError | SyntaxError | _MisfitError)
            summary, is_a_lookup = _summary(error, self._path), isinstance(error, LookupError)
            raise HandlerFailedError(traceback.format_exc(), summary, is_for_any_input, is_a_lookup) from None

    def shrink(self) -> None:
        if self._model:
            self._model.shrink()

    async def _dispatch(self, method: str, inputs: Values, outputs: Sequence[str], ends: dict[str, float]) -> Values:
        if method in (NEXT, CLOSE):
            return await (self._generators.next if method == NEXT else self._generators.close)(inputs[STREAM])
        pickled, number = inputs.pop(STATE, None), inputs.pop(STREAM, None)
        state, takes_state = pickle.loads(pickled) if pickled else {}, self.handler.takes_state
        work = self._answer(inputs, state, ends) if method == METHOD else self._step(method, inputs, state)
        if number is not None:
            return await self._generators.begin(number, work, state if takes_state else None)
        answer = only_asked(await work, outputs)
        return answer | {STATE: pickle.dumps(state)} if takes_state else answer

    async def _answer(self, values: Values, state: dict[str, Any], ends: dict[str, float]) -> Any:
        """A request's whole way. If the last function yields, this gives its generator."""
        functions = self._functions
        if self._runner is None:
            *earlier, last = functions.values()
            for function in earlier:
                values = values | await function(values, state)
            result, ends[METHOD] = await last(values, state), perf_counter()
            return result if last.yields else as_outputs(result)
        if before := functions.get("before"):
            method, inputs = self._for_the_model(result := await before(values, state))
            values, ends["before"] = values | result, perf_counter()
        else:
            method = self._wrapped[0]
            inputs = {name: values[name] for name in method.inputs_by_name if name in values}
        answer, ends["run"] = self._runner.run(method.name, inputs, method.output_names), perf_counter()
        if "after" in functions:
            answer, ends["after"] = await self._after(values | answer, state), perf_counter()
        return answer

    async def _step(self, name: str, values: Values, state: dict[str, Any]) -> Any:
        """One function, with the model's run left to the server."""
        if name == "after":
            outputs, carried = values.pop(FOR_THE_MODEL), pickle.loads(values.pop(CARRIED)) if CARRIED in values else {}
            return await self._after(values | carried | outputs, state)
        method, inputs = self._for_the_model(result := await self._functions[name](values, state))
        reads = self.handler.after_reads
        carried = result if reads is None else {name: result[name] for name in reads if name in result}
        return {FOR_THE_MODEL: (method.name, inputs)} | ({CARRIED: pickle.dumps(carried, 5)} if carried else {})

    async def _after(self, values: Values, state: dict[str, Any]) -> Any:
        after = self._functions["after"]
        for one in after.parameters:
            if one.name not in values and not one.is_optional:
                raise _MisfitError(f"`after` takes {quote(one.name)}, which neither `before` nor the model gives")
        result = await after(values, state)
        return result if after.yields else as_outputs(result)

    def _for_the_model(self, result: dict[str, Any]) -> tuple[MethodSpec, Values]:
        for method in self._wrapped:
            if result.keys() >= method.required_names:
                break
        else:
            raise _MisfitError(
                f"`before` gives {quote([*result])}, and the model takes {quote([*self._wrapped[0].inputs_by_name])}"
            )
        try:
            return method, conform_all(method, {name: result[name] for name in method.inputs_by_name if name in result})
        except InvalidInputError as error:
            raise InvalidInputError(f"what `before` made of it doesn't fit the model: {error}") from None

    def _signature(self) -> HandlerSignature:
        first, after = next(iter(self._functions.values())), self._functions.get("after")
        reads = frozenset(one.name for one in after.parameters) if after else frozenset()
        own, given, method = {spec.name: spec for one in self._wrapped for spec in one.inputs}, [], None
        if first is after:
            method = max(self._wrapped, key=lambda one: len(reads.intersection(one.output_names)))
            given = [*method.inputs_by_name, *method.output_names]
            if not first.takes_all and reads.isdisjoint(method.output_names):
                raise LoadError(f"`after` takes none of the model's outputs, which are {quote(method.output_names)}")
        parameters = first.inputs(given)
        inputs = (*(method.inputs if method else ()), *(like_the_models(one, own.get(one.name)) for one in parameters))
        examples = {one.name: one.example for one in parameters if one.example is not None and not one.is_optional}
        takes_all = after is not None and after.takes_all
        return HandlerSignature(
            tuple(self._functions),
            inputs,
            examples,
            method.name if method else None,
            None if takes_all else reads,
            self._model is not None or not self._wrapped,
            any(one.is_async for one in self._functions.values()),
            self.has_one_worker,
            any(one.takes_state for one in self._functions.values()),
        )


def _summary(error: BaseException, handler: Path) -> str:
    """The user's file and line, and what went wrong there."""
    frames = [(one.filename, one.lineno) for one in traceback.extract_tb(error.__traceback__)]
    frames += [(error.filename or "", error.lineno)] if isinstance(error, SyntaxError) else []
    own = [f"{Path(file).name}, line {line}" for file, line in frames if Path(file).is_relative_to(handler.parent)]
    message = (error.msg if isinstance(error, SyntaxError) else str(error)).replace(f"{handler.parent}/", "")
    return f"{(own or [handler.name])[-1]}: {type(error).__name__}: {message[:_LONGEST_MESSAGE]}"


def _import(path: Path) -> Mapping[str, Any]:
    folder = f"{path.parents[1]}/"

    def refuse_writes(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "sqlite3.connect":  # it opens its file by itself, and as root it ignores the file's mode
            may_write = not os.path.exists(arguments[0]) or os.access(arguments[0], os.W_OK)  # noqa: PTH110
        else:
            may_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if may_write and str(arguments[0]).startswith(folder):
            raise PermissionError(
                f"{arguments[0]} is in a copy of the version's files, which would be lost; write elsewhere, "
                "or open a database as file:PATH?mode=ro"
            )

    sys.dont_write_bytecode = True
    sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")  # type: ignore[union-attr]
    sys.addaudithook(refuse_writes)
    sys.path.insert(0, str(path.parent))
    spec = importlib.util.spec_from_loader("handler", loader := SourceFileLoader("handler", str(path)))
    assert spec is not None
    sys.modules["handler"] = module = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return vars(module)
