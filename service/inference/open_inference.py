"""The Open Inference Protocol's answers to all but inference, for HTTP and gRPC alike."""

from collections.abc import Iterable
from importlib.metadata import version as package_version
from typing import Any

from modelpool.runtime.core.errors import InvalidInputError, quote
from modelpool.runtime.core.specs import TensorSpec
from modelpool.runtime.lifecycle.loaded import LoadedVersion
from modelpool.service.formats.raw_tensors import DATATYPES
from modelpool.service.inference.state import Service

Json = dict[str, Any]

_EXTENSIONS = ("binary_tensor_data", "classification", "model_configuration", "model_repository", "statistics")
_STATES = {"ready": "READY", "loading": "LOADING", "unloading": "UNLOADING"}


def server_metadata() -> Json:
    return {"name": "modelpool", "version": package_version("modelpool"), "extensions": list(_EXTENSIONS)}


def model_metadata(service: Service, servable: LoadedVersion, method: str | None = None) -> Json:
    spec = servable.info.method(method)
    inputs, outputs = (
        [{"name": one.name, "datatype": DATATYPES[one.dtype], "shape": _shape(one)} for one in specs]
        for specs in (spec.inputs, spec.outputs)
    )
    return {
        "name": servable.name,
        "versions": service.repository.model(servable.name).released_versions(),
        "platform": servable.info.engine,
        "inputs": inputs,
        "outputs": outputs,
    }


def configuration(servable: LoadedVersion, method: str | None = None) -> Json:
    """The model as Triton would describe it. `dims` leave out the batch axis, if there is one."""
    spec = servable.info.method(method)

    def tensor(one: TensorSpec) -> Json:
        data_type = "STRING" if one.numpy_dtype.hasobject else DATATYPES[one.dtype]
        return {"name": one.name, "data_type": f"TYPE_{data_type}", "dims": _shape(one)[spec.takes_rows :]}

    return {
        "name": servable.name,
        "platform": servable.info.engine,
        "backend": servable.info.engine,
        "max_batch_size": servable.max_batch if spec.takes_rows else 0,
        "input": [tensor(one) | {"optional": one.optional} for one in spec.inputs],
        "output": [*map(tensor, spec.outputs)],
        **({"model_transaction_policy": {"decoupled": True}} if spec.streams else {}),
        **(
            {"sequence_batching": {}}
            if spec.keeps_state
            else {"dynamic_batching": {"max_queue_delay_microseconds": 0}}
            if servable.describe()["pool"].get("batching")
            else {}
        ),
    }


def index(service: Service, only_ready: bool) -> list[Json]:
    return [
        {"name": row.name, "state": _STATES.get(row.state, "UNAVAILABLE")}
        | ({"version": row.version} if row.version else {})
        | {"reason": row.error or "" or ("" if row.state in _STATES else row.state)}
        for row in service.repository.status()
        if row.state == "ready" or not only_ready
    ]


async def load(service: Service, name: str, version: str | None, parameters: Any) -> None:
    if parameters:
        names = list(parameters) if isinstance(parameters, dict) else parameters
        raise InvalidInputError(f"a model loads only from its files, so these parameters are refused: {quote(names)}")
    await service.repository.load(name, version)


async def unload(service: Service, name: str, version: str | None, parameters: Any) -> None:
    if not isinstance(parameters, dict) or parameters.keys() - {"unload_dependents"}:
        raise InvalidInputError(f'the only parameter is "unload_dependents", got {quote(parameters)}')
    await service.repository.unload(name, version)


def statistics(servables: Iterable[LoadedVersion]) -> Json:
    return {"model_stats": [*map(_statistics, servables)]}


def _shape(spec: TensorSpec) -> list[int]:
    return [-1] if spec.tensor_shape is None else list(spec.tensor_shape)


def _statistics(servable: LoadedVersion) -> Json:
    stats = servable.stats
    requests, waited = stats.queue_seconds.count, stats.queue_seconds.total
    totals = {
        "success": (stats.answered, stats.answered_seconds),
        "fail": (requests - stats.answered, max(0, waited + stats.run_seconds - stats.answered_seconds)),
        "queue": (requests, waited),
        "compute_infer": (requests, stats.run_seconds),
        **dict.fromkeys(("compute_input", "compute_output"), (requests, 0)),  # perf_analyzer needs equal counts
        **dict.fromkeys(("cache_hit", "cache_miss"), (0, 0)),
    }
    return {
        "name": servable.name,
        "version": servable.version,
        "inference_count": stats.answered_rows if servable.info.method().takes_rows else stats.answered,
        "execution_count": stats.batch_size.count,
        "inference_stats": {key: {"count": count, "ns": round(time * 1e9)} for key, (count, time) in totals.items()},
    }
