"""A clone: scratch memory over a shared Program."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from time import perf_counter
from typing import Any, Protocol, Self, cast

from modelpool.runtime.core.errors import ClosedError, InvalidInputError
from modelpool.runtime.core.methods import ModelInfo
from modelpool.runtime.core.specs import MethodSpec, Values
from modelpool.runtime.core.tracing import Profile, Tracer, assemble, new_trace_id
from modelpool.runtime.core.values import conform_all
from modelpool.runtime.engines.contract import Runner
from modelpool.runtime.library.handles import InputHandle, OutputHandle
from modelpool.runtime.system.memory import measure_release
from modelpool.runtime.workers.call_stream import CallStream
from modelpool.runtime.workers.hosted import Calls
from modelpool.runtime.workers.remote import RemoteRunner, SentCalls

Inputs = Mapping[str, Any] | Sequence[Any]


class _Owner(Protocol):
    _info: ModelInfo

    def predictor(self) -> "Predictor": ...
    def release_scratch(self, predictors: Iterable["Predictor"]) -> None: ...


class Predictor:
    """Runs a Program's methods. Get one from `Program.predictor()` or `clone()`.

    Calls on one Predictor take turns, so give each thread its own clone. Closing the Program closes it.
    """

    def __init__(self, program: _Owner, runner: Runner) -> None:
        self._program = program
        self._runner: Runner | None = runner
        self._turn = threading.RLock()
        self._inputs: dict[tuple[str, str], InputHandle] = {}
        self._outputs: dict[tuple[str, str], OutputHandle] = {}

    @property
    def input_names(self) -> list[str]:
        return list(self._method(None).inputs_by_name)

    @property
    def output_names(self) -> list[str]:
        return list(self._method(None).output_names)

    def clone(self) -> "Predictor":
        """Another Predictor over the same weights, with handles of its own."""
        self._open_runner()
        return self._program.predictor()

    def run(
        self,
        inputs: Inputs | None = None,
        *,
        method: str | None = None,
        outputs: Sequence[str] | None = None,
        tracer: Tracer | None = None,
    ) -> Values:
        """Outputs by name, for inputs in a dict by name, in a list by position, or already set through handles."""
        with self._turn:
            spec = self._method(method, inputs)
            self._forget_outputs()
            started = perf_counter()
            job = spec.name, self._gather(spec, inputs), spec.select_outputs(outputs)
            if tracer is None:
                results = self.run_validated(*job)
            else:
                decoded = perf_counter()
                results, profile = self.trace_validated(*job)
                stages = [("decode", decoded - started), ("run", perf_counter() - decoded)]
                tracer.record(assemble(new_trace_id(), (None, None, spec.name), stages, profile))
            if inputs is None:
                for name in results:
                    self.output(name, method=method)
            for name, value in results.items():
                if handle := self._outputs.get((spec.name, name)):
                    results[name] = handle._deliver(value)
            return results

    def __call__(self, *inputs: Any, method: str | None = None) -> Any:
        """Just the first output, for inputs by position or in one dict."""
        spec = self._method(method, inputs[0] if len(inputs) == 1 else None)
        by_name = len(inputs) == 1 and isinstance(inputs[0], Mapping) and spec.inputs[0].kind != "map"
        first = spec.output_names[0]
        return self.run(inputs[0] if by_name else inputs, method=spec.name, outputs=[first])[first]

    def run_validated(self, method: str, inputs: Values, outputs: Sequence[str]) -> Values:
        """Run on arrays that are known to match the method's specs. Handles play no part."""
        with self._turn:
            return self._open_runner().run(method, inputs, outputs)

    def trace_validated(self, method: str, inputs: Values, outputs: Sequence[str]) -> tuple[Values, Profile]:
        with self._turn:
            return self._open_runner().trace(method, inputs, outputs)

    def send_calls(self, calls: Sequence[Calls], give_up: Callable[[], bool]) -> SentCalls:
        """For a handler: see `RemoteRunner.send_calls`."""
        return cast(RemoteRunner, self._open_runner()).send_calls(calls, give_up)

    def stream_calls(self) -> CallStream:
        """For a handler whose calls overlap. The caller closes the result."""
        return cast(RemoteRunner, self._open_runner()).stream_calls()

    def state_bytes(self) -> int:
        """What the engine keeps for this clone between runs."""
        return runner.state_bytes if (runner := self._runner) else 0

    def is_waiting(self) -> bool:
        """From another thread, whether the run in progress is using no CPU just now."""
        return (runner := self._runner) is not None and runner.is_waiting()

    def input(self, name: str | int, *, method: str | None = None) -> InputHandle:
        spec = self._method(method)
        tensor = spec.input(_name_of(name, list(spec.inputs_by_name)))
        return self._inputs.setdefault((spec.name, tensor.name), InputHandle(tensor, self._open_runner))

    def output(self, name: str | int, *, method: str | None = None) -> OutputHandle:
        spec = self._method(method)
        tensor = spec.output(_name_of(name, spec.output_names))
        return self._outputs.setdefault((spec.name, tensor.name), OutputHandle(tensor, self._open_runner))

    def clear_intermediates(self) -> None:
        """Let go of what the last run left behind, in the engine and in the output handles."""
        with self._turn:
            self._open_runner().clear_intermediates()
            self._forget_outputs()

    def shrink(self) -> int:
        """Free this clone's scratch memory and what clones share. Returns the bytes that the system got back."""
        self._open_runner()
        return measure_release(lambda: self._program.release_scratch([self])).released_bytes

    def release_scratch(self) -> None:
        """This clone's part of a shrink. A clone that is running needs its memory, and is passed over."""
        if self._turn.acquire(blocking=False):
            try:
                if self._runner is not None:
                    self._runner.shrink()
            finally:
                self._turn.release()

    def interrupt(self) -> None:
        """From another thread, make the run in progress fail early, where the engine can."""
        if runner := self._runner:
            runner.interrupt()

    def close(self) -> None:
        """Wait for a run in progress, then free the clone. Closing twice does nothing."""
        with self._turn:
            runner, self._runner = self._runner, None
            self._inputs.clear()
            self._outputs.clear()
            if runner is not None:
                runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open_runner(self) -> Runner:
        if self._runner is None:
            raise ClosedError("this Predictor is closed, or its Program is")
        return self._runner

    def _method(self, name: str | None, inputs: Any = None) -> MethodSpec:
        self._open_runner()
        return self._program._info.method(name, inputs.keys if isinstance(inputs, Mapping) else tuple)

    def _forget_outputs(self) -> None:
        for handle in self._outputs.values():
            handle._value = None

    def _gather(self, spec: MethodSpec, inputs: Inputs | None) -> Values:
        if inputs is None:
            handles = (handle for (method, _), handle in self._inputs.items() if method == spec.name)
            inputs = {handle.spec.name: handle._value for handle in handles if handle._value is not None}
        elif isinstance(inputs, list | tuple):
            if len(inputs) > len(spec.inputs):
                raise InvalidInputError(f"expected at most {len(spec.inputs)} inputs by position, got {len(inputs)}")
            inputs = dict(zip(spec.inputs_by_name, inputs, strict=False))
        elif not isinstance(inputs, Mapping):
            inputs = {spec.only_input().name: inputs}
        try:
            return conform_all(spec, inputs)
        except InvalidInputError as error:
            raise type(error)(self._program._info.with_task_refusal(str(error))) from None


def _name_of(name: str | int, names: Sequence[str]) -> str:
    if isinstance(name, str):
        return name
    if 0 <= name < len(names):
        return names[name]
    raise InvalidInputError(f"expected a position from 0 to {len(names) - 1}, got {name}")
