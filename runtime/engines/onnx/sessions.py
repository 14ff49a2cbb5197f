"""Opens ONNX Runtime sessions with the options that suit a server."""

from pathlib import Path
from typing import Any

import onnxruntime as ort

from modelpool.runtime.engines.contract import LoadOptions

_FATAL_ONLY = 4  # failures reach the caller as exceptions; logging them too would let bad requests flood the log


def open_session(source: Path | bytes, options: LoadOptions) -> Any:
    settings = ort.SessionOptions()
    settings.log_severity_level = _FATAL_ONLY
    # Left to itself it sizes its pools from the host's cores, not the container's.
    settings.intra_op_num_threads = options.threads
    settings.inter_op_num_threads = 1
    # Spinning threads would take cores from other clones.
    settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # Patterns hold one block for each input shape seen, for a gain of about 2%.
    settings.enable_mem_pattern = False
    return ort.InferenceSession(source, settings, providers=["CPUExecutionProvider"], enable_fallback=False)
