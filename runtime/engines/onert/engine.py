"""Runs circle and TFLite models."""

import ctypes
import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from modelpool.runtime.core.phases import Phases
from modelpool.runtime.core.specs import Values
from modelpool.runtime.core.tracing import Operator, Profile
from modelpool.runtime.engines.contract import LoadOptions, Model, WorkerModel
from modelpool.runtime.engines.faults import loading, running
from modelpool.runtime.engines.onert import model_file
from modelpool.runtime.engines.onert.session import Session

_PR_SET_PDEATHSIG = 1


def load(source: Path, options: LoadOptions, phases: Phases) -> Model:
    os.environ["NUM_THREADS"] = str(options.threads)
    with loading("onert"):
        with phases("verify"):
            parsed = model_file.parse(source.read_bytes())
        with phases("map_weights"):
            return OnertModel(str(source), parsed)


class OnertModel(WorkerModel):
    def __init__(self, path: str, parsed: Any) -> None:
        self._path, self._session = path, Session(path)
        self._method, self._plan = model_file.describe(parsed), model_file.operators(parsed)
        self.methods = {self._method.name: self._method}

    def run(self, method: str, inputs: Values, outputs: Sequence[str]) -> Values:
        with running():
            try:
                results = self._session.run([inputs[spec.name] for spec in self._method.inputs])
            except Exception:
                self.shrink()  # a session that has failed may be half prepared
                raise
        return {
            name: result for name, result in zip(self._method.output_names, results, strict=True) if name in outputs
        }

    def trace(self, method: str, inputs: Values, outputs: Sequence[str]) -> tuple[Values, Profile]:
        results = self.run(method, inputs, outputs)
        with tempfile.TemporaryDirectory(prefix="modelpool-") as folder:
            subprocess.run(
                [sys.executable, "-P", "-m", Session.__module__, self._path],
                input=pickle.dumps([inputs[spec.name] for spec in self._method.inputs]),
                env=os.environ | {"TRACING_MODE": "1", "WORKSPACE_DIR": folder},
                preexec_fn=lambda: ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
                check=True,
            )
            return results, self._profile(json.loads(Path(folder, "trace.chrome.json").read_bytes())["traceEvents"])

    def plan(self, method: str) -> list[Operator]:
        return self._plan

    def shrink(self) -> None:
        """onert frees memory only with its session."""
        self._session = Session(self._path)

    def _profile(self, events: list[dict[str, Any]]) -> Profile:
        """Pairs the main subgraph's begin and end events. Other subgraphs run inside an If or a While."""
        events = [event for event in events if event.get("args", {}).get("subgraph") == "0"]
        first, last = [index for index, event in enumerate(events) if event["name"] == "$0 subg"][-2:]
        began, steps = int(events[first]["ts"]), events[first + 1 : last]
        planned, operators = {operator.node_name: operator for operator in self._plan}, []
        for begin, end in zip(steps[::2], steps[1::2], strict=True):
            node, name = begin["name"].split(" ", 1)
            shapes = [text[6:-1].split() for key, text in begin["args"].items() if key.startswith("input_shape")]
            operators.append(
                replace(
                    planned.get(node) or Operator(name, node),
                    start_us=int(begin["ts"]) - began,
                    end_us=int(end["ts"]) - began,
                    preferred_compute_unit=begin["tid"].rpartition(" ")[2],
                    metadata={"input_shapes": [[int(size) for size in shape] for shape in shapes]},
                )
            )
        return Profile(operators, int(events[last]["ts"]) - began)
