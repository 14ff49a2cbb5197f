"""Runs Paddle Inference's predictors."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from time import perf_counter
from typing import Any

from paddle import inference

from modelpool.runtime.core.phases import Phases
from modelpool.runtime.core.specs import Values
from modelpool.runtime.core.tracing import Operator, Profile
from modelpool.runtime.engines import companions
from modelpool.runtime.engines.contract import LoadOptions, Model, WorkerModel
from modelpool.runtime.engines.faults import loading, running
from modelpool.runtime.engines.paddle.model_file import Description, check_parameters, describe

_SHAPES_CACHED = 16  # oneDNN would otherwise keep kernels for every shape that it has seen


def load(source: Path, options: LoadOptions, phases: Phases) -> Model:
    (parameters,) = companions(source)
    with loading("Paddle"):
        with phases("verify"):
            description = describe(source)
            check_parameters(parameters, description.parameters)
        with phases("optimise"):
            config = inference.Config(str(source), str(parameters))
            config.disable_gpu()
            config.disable_glog_info()
            config.set_cpu_math_library_num_threads(options.threads)
            config.set_mkldnn_cache_capacity(_SHAPES_CACHED)
            return PaddleModel(inference.create_predictor(config), description, source.suffix.lower() == ".pdmodel")


class PaddleModel(WorkerModel):
    def __init__(self, predictor: Any, description: Description, clones_share: bool) -> None:
        self._clones_share = clones_share
        self._tracing: tuple[Any, _Hooks] | None = None
        self._predictor, self._operator_names = predictor, description.operator_names
        self.methods = {description.method.name: description.method}

    def run(self, method: str, inputs: Values, outputs: Sequence[str]) -> Values:
        return _run(self._predictor, inputs, outputs)

    def trace(self, method: str, inputs: Values, outputs: Sequence[str]) -> tuple[Values, Profile]:
        """Traces run on a clone of the predictor, since a hook can't be removed."""
        if self._tracing is None:
            self._tracing = clone, hooks = self._predictor.clone(), _Hooks()
            clone.register_input_hook(hooks.on_input)
            clone.register_output_hook(hooks.on_output)
        clone, hooks = self._tracing
        _run(clone, inputs, outputs)
        hooks.reset()
        results = _run(clone, inputs, outputs)
        return results, Profile(hooks.operators, hooks.elapsed_us())

    def plan(self, method: str) -> list[Operator]:
        return [Operator(name, preferred_compute_unit="cpu") for name in self._operator_names]

    def clear_intermediates(self) -> None:
        self._predictor.clear_intermediate_tensor()

    def shrink(self) -> None:
        self._predictor.try_shrink_memory()
        # Dropping a clone that shares its parent's weights frees them, and the parent then answers wrongly.
        if not self._clones_share:
            self._tracing = None
        elif self._tracing is not None:
            self._tracing[0].try_shrink_memory()


def _run(predictor: Any, inputs: Values, outputs: Sequence[str]) -> Values:
    with running():
        for name, array in inputs.items():
            predictor.get_input_handle(name).copy_from_cpu(array)
        predictor.run()
        return {name: predictor.get_output_handle(name).copy_to_cpu() for name in outputs}


class _Hooks:
    """An operator runs between the hook for its last input and the hook for its first output."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.operators: list[Operator] = []
        self._began, self._last_hook_us, self._has_ended = perf_counter(), 0.0, False

    def elapsed_us(self) -> float:
        return (perf_counter() - self._began) * 1e6

    def on_input(self, *_: object) -> None:
        self._last_hook_us, self._has_ended = self.elapsed_us(), False

    def on_output(self, node: str, variable: str, tensor: Any) -> None:
        if not self._has_ended or self.operators[-1].node_name != node:
            operator = Operator(node.partition(":")[0], node, [], self._last_hook_us, self.elapsed_us())
            self.operators.append(replace(operator, preferred_compute_unit="cpu", metadata={"output_shapes": []}))
        operator = self.operators[-1]
        # A variable with no name of its own is called after an address.
        name = variable.partition("_")[2] if variable.startswith("0x") else variable
        self.operators[-1] = replace(operator, output_names=[*(operator.output_names or ()), name])
        operator.metadata["output_shapes"].append(list(tensor.shape))
        self._last_hook_us, self._has_ended = self.elapsed_us(), True
