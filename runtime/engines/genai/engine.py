"""Generates text by continuous batching, and transcribes with Whisper. The engine samples, and keeps the cache."""

import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import openvino as ov
import openvino_genai as genai

from modelpool.runtime.core.errors import EngineError, InvalidInputError
from modelpool.runtime.core.phases import Phases
from modelpool.runtime.core.specs import DEFAULT_METHOD, MethodSpec, TensorSpec, Values
from modelpool.runtime.core.tracing import Operator, Profile
from modelpool.runtime.engines.contract import Batching, LoadOptions, Model, WorkerModel
from modelpool.runtime.engines.faults import loading, plain, running
from modelpool.runtime.engines.genai.protocol import DECODER, JOINING, LEAVING, SAMPLES, SAMPLING, STEPPED, TOKEN_IDS

_MOST_TOKENS_IN_A_STEP = 128  # a longer prompt takes several steps, so that it holds up no other stream for long
_SAMPLING_SPEC = TensorSpec(SAMPLING, "string", (), kind="json")
_LONE = -1


def load(source: Path, options: LoadOptions, phases: Phases) -> Model:
    # Left to itself it picks bfloat16 where the CPU has it, and keeps the attention cache in 8 bits.
    exactly = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
    properties = exactly | {"INFERENCE_NUM_THREADS": options.threads, "ENABLE_CPU_PINNING": False}
    with loading("OpenVINO GenAI"), phases("optimise"):
        return (Whisper if source.name == DECODER else Generator)(source.parent, properties)


class _Pipeline(WorkerModel):
    keeps_no_state = True

    def plan(self, method: str) -> list[Operator]:
        return [Operator(type(self).__name__, "OpenVINO GenAI", preferred_compute_unit="cpu")]

    def trace(self, method: str, inputs: Values, outputs: Sequence[str]) -> tuple[Values, Profile]:
        """The engine times no operators."""
        started = perf_counter()
        return self.run(method, inputs, outputs), Profile([], (perf_counter() - started) * 1e6)


class Generator(_Pipeline):
    batching = Batching(False, "the engine joins streams in each step", can_be_forced=False)
    has_one_worker = True

    def __init__(self, folder: Path, properties: dict[str, Any]) -> None:
        scheduling = genai.SchedulerConfig()
        scheduling.max_num_batched_tokens = _MOST_TOKENS_IN_A_STEP
        self._pipeline = genai.ContinuousBatchingPipeline(folder, scheduling, "CPU", properties)
        self._streams: dict[int, Any] = {}
        self._requests = itertools.count()
        inputs = TensorSpec("input_ids", "int64", (1, -1)), _SAMPLING_SPEC
        self.methods = {
            DEFAULT_METHOD: MethodSpec(
                DEFAULT_METHOD, inputs, (TensorSpec(TOKEN_IDS, "int64", (1, -1)),), streams=True, is_for_its_task=True
            )
        }
        self.example = {"input_ids": np.ones((1, 1), np.int64), SAMPLING: {"max_new_tokens": 1}}

    def run(self, method: str, inputs: Values, outputs: Sequence[str]) -> Values:
        if JOINING in inputs:
            return {STEPPED: self._step(inputs[JOINING], inputs[LEAVING])}
        ids, joining, has_ended = list[int](), {_LONE: inputs}, False
        while not has_ended:
            if isinstance(outcome := self._step(joining, ()).get(_LONE, ([], False)), Exception):
                raise outcome
            ids, joining, has_ended = ids + outcome[0], {}, outcome[1]
        return {TOKEN_IDS: np.array([ids], np.int64)}

    def _step(self, joining: dict[int, Values], leaving: Sequence[int]) -> dict[int, Any]:
        """For each stream, its new tokens and whether it has ended, or else its error."""
        stepped: dict[int, Any] = {}
        for number in leaving:
            if handle := self._streams.pop(number, None):
                handle.cancel()
        for number, inputs in joining.items():
            try:
                prompt = ov.Tensor(np.array(inputs["input_ids"], np.int64))
                self._streams[number] = self._pipeline.add_request(
                    next(self._requests), prompt, _config(inputs[SAMPLING])
                )
            except (RuntimeError, TypeError) as error:
                stepped[number] = InvalidInputError(f"the engine refuses the request: {plain(error)}")
        if self._pipeline.has_non_finished_requests():
            self._pipeline.step()
        for number, handle in list(self._streams.items()):
            status, ids = handle.get_status(), []
            while handle.can_read():
                ids += [token for output in handle.read().values() for token in output.generated_ids]
            stepped[number] = ids, status == genai.GenerationStatus.FINISHED
            if status == genai.GenerationStatus.IGNORED:
                stepped[number] = EngineError("there is too little memory for the attention cache")
            if status != genai.GenerationStatus.RUNNING:
                del self._streams[number]
        return stepped


def _config(sampling: dict[str, Any]) -> Any:
    config = genai.GenerationConfig(
        **{name: value for name, value in sampling.items() if name not in ("json_schema", "stop_token_ids")}
    )
    config.stop_token_ids = set(sampling.get("stop_token_ids", ()))
    if "json_schema" in sampling:
        config.structured_output_config = genai.StructuredOutputConfig(json_schema=json.dumps(sampling["json_schema"]))
    return config


class Whisper(_Pipeline):
    batching = Batching(False, "the engine takes one recording at a time", can_be_forced=False)

    def __init__(self, folder: Path, properties: dict[str, Any]) -> None:
        self._pipeline = genai.WhisperPipeline(folder, "CPU", **properties)
        inputs = TensorSpec(SAMPLES, "float32", (1, -1)), _SAMPLING_SPEC
        self.methods = {
            DEFAULT_METHOD: MethodSpec(
                DEFAULT_METHOD, inputs, (TensorSpec("text", "string", (1,)),), is_for_its_task=True
            )
        }
        self.example = {SAMPLES: np.zeros((1, 1600), np.float32), SAMPLING: {"max_new_tokens": 1}}

    def run(self, method: str, inputs: Values, outputs: Sequence[str]) -> Values:
        with running():
            return {"text": np.array(self._pipeline.generate(inputs[SAMPLES][0], **inputs[SAMPLING]).texts, object)}
