"""Runs ExecuTorch programs. A program's methods share one arena, so only one may run at a time."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from executorch.extension.pybindings.portable_lib import _unsafe_reset_threadpool
from executorch.runtime import Runtime, Verification

from modelpool.runtime.core.errors import ConflictError, quote
from modelpool.runtime.core.phases import Phases
from modelpool.runtime.core.specs import Array, TensorSpec, Values
from modelpool.runtime.core.tracing import Operator, Profile
from modelpool.runtime.engines.contract import EngineState, LoadOptions, Model, WorkerModel
from modelpool.runtime.engines.executorch.events import last_run
from modelpool.runtime.engines.executorch.program_file import MethodFacts, read_methods
from modelpool.runtime.engines.faults import failing_as, loading, running
from modelpool.runtime.engines.torch_values import to_array, to_scalar, to_tensor


def load(source: Path, options: LoadOptions, phases: Phases) -> Model:
    _unsafe_reset_threadpool(options.threads)  # safe while no method is loaded
    with loading("ExecuTorch"):
        with phases("verify"):
            facts = read_methods(source.read_bytes())
            level = Verification.InternalConsistency if options.verification == "full" else Verification.Minimal
            Runtime.get().load_program(source, verification=level)
        with phases("map_weights"):
            return ExecuTorchModel(source, facts)


class ExecuTorchModel(WorkerModel):
    def __init__(self, source: Path, facts: dict[str, MethodFacts]) -> None:
        self._source, self._facts = source, facts
        self._program = self._open()
        self.methods = {name: method.spec for name, method in facts.items()}
        # The file is mapped, but a delegate copies its weights.
        steps = (step for method in facts.values() for step in method.instructions.values())
        self.shares_weights = all(step.preferred_compute_unit == "cpu" for step in steps)

    def prepare(self, method: str) -> None:
        self._prepared(self._program, method)

    def run(self, method: str, inputs: Values, outputs: Sequence[str]) -> Values:
        return self._run(self._program, method, inputs, outputs)

    def new_state(self) -> EngineState:
        """The state lies in a program's arena, where a second method would overwrite it."""
        program, used = self._open(), list[str]()

        def run(method: str, inputs: Values, outputs: Sequence[str]) -> Values:
            if used and used != [method]:
                raise ConflictError(f"this state is that of the method {quote(used[0])}, and can't be shared")
            used[:] = [method]
            return self._run(program, method, inputs, outputs)

        return EngineState(run, lambda: self.methods[used[0]].planned_bytes or 0)

    def trace(self, method: str, inputs: Values, outputs: Sequence[str]) -> tuple[Values, Profile]:
        program = self._open(enable_etdump=True, debug_buffer_size=0)  # any other size aborts a later run
        self._run(program, method, {name: array.copy() for name, array in inputs.items()}, outputs)
        results = self._run(program, method, inputs, outputs)
        with tempfile.TemporaryDirectory(prefix="modelpool-") as folder:
            program.write_etdump_result_to_file(f"{folder}/events", f"{folder}/debug")
            return results, last_run(Path(folder, "events").read_bytes(), self._facts[method].instructions)

    def plan(self, method: str) -> list[Operator]:
        return list(self._facts[method].instructions.values())

    def shrink(self) -> None:
        """The runtime frees a method's memory only with its program. Methods are prepared again on their next use."""
        self._program = self._open()

    def _open(self, **options: Any) -> Any:
        return Runtime.get().load_program(self._source, verification=Verification.Minimal, **options)

    def _prepared(self, program: Any, method: str) -> Any:
        with failing_as(ConflictError, f"method {quote(method)} can't be prepared"):
            return program.load_method(method)

    def _run(self, program: Any, method: str, inputs: Values, outputs: Sequence[str]) -> Values:
        facts = self._facts[method]
        arguments = [spec and _argument(spec, inputs[spec.name], facts) for spec in facts.arguments]
        with running():
            results = zip(facts.results, self._prepared(program, method).execute(arguments), strict=True)
        return {spec.name: to_array(spec, value) for spec, value in results if spec and spec.name in outputs}


def _argument(spec: TensorSpec, array: Array, facts: MethodFacts) -> Any:
    if (order := facts.axis_orders.get(spec.name)) is None:
        return to_scalar(spec, array)
    return to_tensor(np.asarray(array.transpose(order), order="C").transpose(np.argsort(order)))
