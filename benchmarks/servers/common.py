"""What every peer shares: the settings in its environment and one identical ONNX Runtime session."""

import os
from itertools import pairwise

import numpy as np
import onnxruntime as ort

HOST = "127.0.0.1"
PORT = int(os.environ["PORT"])
GRPC_PORT = int(os.environ.get("GRPC_PORT", 0))
WORKERS = int(os.environ["WORKERS"])
BATCH = int(os.environ["BATCH"])  # largest dynamic batch; 1 switches batching off
DTYPES = {"tensor(float)": np.float32, "tensor(int64)": np.int64}


class Model:
    def __init__(self):
        options = ort.SessionOptions()
        options.intra_op_num_threads = int(os.environ["ORT_THREADS"])
        # Spinning threads would take the cores from the HTTP front end and from wrk.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self.session = ort.InferenceSession(os.environ["MODEL"], options, providers=["CPUExecutionProvider"])
        self.dtypes = {i.name: DTYPES[i.type] for i in self.session.get_inputs()}
        self.outputs = [o.name for o in self.session.get_outputs()]

    def arrays(self, lists):
        return {name: np.asarray(lists[name], dtype) for name, dtype in self.dtypes.items()}

    def run(self, feed):
        return dict(zip(self.outputs, self.session.run(None, feed), strict=True))

    def run_many(self, feeds):
        """Join several requests into one call and split the answer (for peers that leave this to us)."""
        if len(feeds) == 1:
            return [self.run(feeds[0])]
        joined = self.run({name: np.concatenate([f[name] for f in feeds]) for name in self.dtypes})
        ends = np.cumsum([len(next(iter(f.values()))) for f in feeds]).tolist()
        return [{name: out[a:b] for name, out in joined.items()} for a, b in pairwise([0, *ends])]
