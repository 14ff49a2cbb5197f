"""Opens ONNX Runtime sessions with the options that suit a server."""

from pathlib import Path
from typing import Any

import onnxruntime as ort

from modelpool.runtime.core.errors import LoadError, quote
from modelpool.runtime.engines.contract import LoadOptions
from modelpool.runtime.engines.onnx import providers

_FATAL_ONLY = 4  # failures reach the caller as exceptions; logging them too would let bad requests flood the log
# On a CPU these fused operators are slower than their parts, by 7% and 2% of a MiniLM's run.
_SLOW_FUSIONS = ["SkipLayerNormFusion", "BiasGeluFusion"]


def open_session(
    source: Path | bytes, options: LoadOptions, *, optimised: bool, profile_in: Path | None = None, spins: bool = False
) -> Any:
    """A session on the shared arena. If it `spins`, its threads keep their CPUs between the operators of a run."""
    settings = _settings(options.threads, spins)
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    settings.add_session_config_entry("session.use_env_allocators", "1")
    # Weights get blocks of their own, or they would keep the arena's regions from being freed.
    settings.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
    if optimised and providers.only_cpu(options.providers):
        settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    if profile_in is not None:
        settings.enable_profiling = True
        settings.profile_file_prefix = str(profile_in / "profile")
    chosen = providers.resolve(options.providers)
    left_out = _SLOW_FUSIONS * providers.only_cpu(options.providers)
    session = ort.InferenceSession(
        source, settings, [*chosen.items()], enable_fallback=False, disabled_optimizers=left_out
    )
    if missing := chosen.keys() - set(session.get_providers()):  # it only warns
        raise LoadError(f"these providers didn't start, so a driver or library is missing: {quote(sorted(missing))}")
    return session


def open_apart(optimised: bytes, weights_folder: Path) -> Any:
    """A session on the CPU that runs a graph as it is, and leaves nothing in the shared arena."""
    settings = _settings(1)
    settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    settings.enable_cpu_mem_arena = False
    settings.add_session_config_entry("session.model_external_initializers_file_folder_path", str(weights_folder))
    return ort.InferenceSession(optimised, settings, providers=[providers.CPU], enable_fallback=False)


def save_optimised(source: Path | bytes, target: Path, for_cpu: bool) -> None:
    """The weights go beside the graph, already packed for this CPU, so that sessions map them and copy nothing."""
    settings = _settings(1)
    settings.optimized_model_filepath = str(target)
    settings.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
    if for_cpu:
        settings.add_session_config_entry("session.save_external_prepacked_constant_initializers", "1")
    else:  # the rest depends on the provider, and is done as each session opens
        settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    ort.InferenceSession(source, settings, [providers.CPU], enable_fallback=False, disabled_optimizers=_SLOW_FUSIONS)


def _settings(threads: int, spins: bool = False) -> Any:
    settings = ort.SessionOptions()
    settings.log_severity_level = _FATAL_ONLY
    # Left to itself it sizes its pools from the host's cores, not the container's.
    settings.intra_op_num_threads = threads
    settings.inter_op_num_threads = 1
    # Spinning threads would take cores from other clones.
    settings.add_session_config_entry("session.intra_op.allow_spinning", str(int(spins)))
    # Patterns hold one block for each input shape seen, for a gain of about 2%.
    settings.enable_mem_pattern = False
    return settings
