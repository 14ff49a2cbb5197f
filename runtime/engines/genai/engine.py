"""Generates text by continuous batching, and transcribes with Whisper. The engine samples, and keeps the cache."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import openvino as ov
import openvino_genai as genai

from modelpool.runtime.core.errors import EngineError, InvalidInputError, OverloadedError, TooLargeError
from modelpool.runtime.core.phases import Phases
from modelpool.runtime.core.specs import DEFAULT_METHOD, MethodSpec, TensorSpec, Values
from modelpool.runtime.core.tracing import Operator, Profile
from modelpool.runtime.engines.contract import Batching, LoadOptions, Model, WorkerModel
from modelpool.runtime.engines.faults import loading, plain, running
from modelpool.runtime.engines.genai.protocol import DECODER, JOINING, LEAVING, SAMPLES, SAMPLING, STEPPED, TOKEN_IDS
from modelpool.runtime.engines.genai.schemas import SchemaQueue, constraint
from modelpool.runtime.system.allocator import drop_mapped_pages

# Left to itself it picks bfloat16 where the CPU has it, and keeps the attention cache in 8 bits.
EXACTLY = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
_MOST_TOKENS_IN_A_STEP = 128  # a longer prompt takes several steps, so that it holds up no other stream for long
_SAMPLING_SPEC = TensorSpec(SAMPLING, "string", (), kind="json")
_MOST_CACHE, _CACHE_WORTH_A_RELOAD, _SCHEMAS_WORTH_A_RELOAD = 2 * 10**9, 128 * 2**20, 256
_LONE = -1
_WAIT_FOR_SCHEMAS = 0.02  # in a step that has nothing else to do


def load(source: Path, options: LoadOptions, phases: Phases) -> Model:
    properties = EXACTLY | {"INFERENCE_NUM_THREADS": options.threads, "ENABLE_CPU_PINNING": False}
    with loading("OpenVINO GenAI"), phases("optimise"):
        if source.name == DECODER:
            return Whisper(source.parent, properties)
        return Generator(source.parent, properties, options.max_scratch or _MOST_CACHE)


class _Pipeline(WorkerModel):
    keeps_no_state = True
    _folder: Path

    def shrink(self) -> None:
        """The engine has repacked nearly all of the weights, and doesn't read those from their files again."""
        drop_mapped_pages(self._folder)

    def plan(self, method: str) -> list[Operator]:
        return [Operator(type(self).__name__, "OpenVINO GenAI", preferred_compute_unit="cpu")]

    def trace(self, method: str, inputs: Values, outputs: Sequence[str]) -> tuple[Values, Profile]:
        """The engine times no operators."""
        started = perf_counter()
        return self.run(method, inputs, outputs), Profile([], (perf_counter() - started) * 1e6)


class Generator(_Pipeline):
    batching = Batching(False, "the engine joins streams in each step", can_be_forced=False)
    has_one_worker = True
    _pipeline: Any

    def __init__(self, folder: Path, properties: dict[str, Any], most_cache: int) -> None:
        self._folder, self._properties, self._most_cache = folder, properties, most_cache
        self._requests = itertools.count()
        self._open()
        inputs, outputs = (
            (TensorSpec("input_ids", "int64", (1, -1)), _SAMPLING_SPEC),
            (TensorSpec(TOKEN_IDS, "int64", (1, -1)),),
        )
        self.methods = {DEFAULT_METHOD: MethodSpec(DEFAULT_METHOD, inputs, outputs, streams=True, is_for_its_task=True)}
        self.example = {"input_ids": np.ones((1, 1), np.int64), SAMPLING: {"max_new_tokens": 1}}

    def run(self, method: str, inputs: Values, outputs: Sequence[str]) -> Values:
        if JOINING in inputs:
            return {STEPPED: self._step(inputs[JOINING], inputs[LEAVING])}
        ids, joining, has_ended = list[int](), {_LONE: inputs}, False
        while not has_ended:
            if isinstance(outcome := self._step(joining, ())[_LONE], Exception):
                raise outcome
            ids, joining, has_ended = ids + outcome[0], {}, outcome[1]
        return {TOKEN_IDS: np.array([ids], np.int64)}

    def shrink(self) -> None:
        """The attention cache and the compiled schemas go only with their pipeline."""
        is_idle = not self._streams and not self._schemas.held
        cache, schemas = self._pipeline.get_metrics().kv_cache_size_in_bytes, len(self._schemas.seen)
        if is_idle and (cache > _CACHE_WORTH_A_RELOAD or schemas > _SCHEMAS_WORTH_A_RELOAD):
            self._open()
            self.run(DEFAULT_METHOD, self.example or {}, ())
        super().shrink()

    def _open(self) -> None:
        self._streams: dict[int, Any] = {}
        self._beginning: set[int] = set()  # those with a schema, and no token yet
        self._pipeline = None  # first, so that there are never two
        (scheduling := genai.SchedulerConfig()).max_num_batched_tokens = _MOST_TOKENS_IN_A_STEP
        self._pipeline = genai.ContinuousBatchingPipeline(self._folder, scheduling, "CPU", self._properties)
        self._schemas = SchemaQueue(self._pipeline.get_tokenizer())

    def _step(self, joining: dict[int, Values], leaving: Sequence[int]) -> dict[int, Any]:
        """For each stream, its new tokens and whether it has ended, or else its error."""
        for number in leaving:
            self._schemas.discard(number)
            if handle := self._streams.pop(number, None):
                handle.cancel()
        stepped = self._admit(joining)
        try:
            if self._pipeline.has_non_finished_requests():
                self._pipeline.step()
        except RuntimeError as error:  # it would fail every later step too
            self._open()
            raise EngineError(f"a step failed: {plain(error)}") from error
        for number, handle in list(self._streams.items()):
            status, ids = handle.get_status(), []
            while handle.can_read():
                ids += [token for output in handle.read().values() for token in output.generated_ids]
            stepped[number] = ids, status == genai.GenerationStatus.FINISHED
            if ids:
                self._beginning.discard(number)
            if status == genai.GenerationStatus.IGNORED:
                stepped[number] = EngineError("there is too little memory for the attention cache")
            if status != genai.GenerationStatus.RUNNING:
                del self._streams[number]
        return stepped | self._make_room()

    def _admit(self, joining: dict[int, Values]) -> dict[int, Any]:
        """Gives the outcomes of the streams that can't take this step."""
        self._schemas.held |= {number: one for number, one in joining.items() if "json_schema" in one[SAMPLING]}
        free = {number: one for number, one in joining.items() if number not in self._schemas.held}
        self._beginning &= self._streams.keys()
        if not self._beginning:
            self._schemas.start_round()
        compiled = self._schemas.take(0 if self._streams or free else _WAIT_FOR_SCHEMAS)
        self._beginning |= compiled.keys()
        outcomes: dict[int, Any] = {number: ([], False) for number in self._schemas.held}
        for number, inputs in (free | compiled).items():
            try:
                if isinstance(inputs, BaseException):
                    raise inputs
                prompt, config = ov.Tensor(np.array(inputs["input_ids"], np.int64)), _config(inputs[SAMPLING])
                self._streams[number] = self._pipeline.add_request(next(self._requests), prompt, config)
            except InvalidInputError as error:
                outcomes[number] = error
            except (RuntimeError, TypeError) as error:
                outcomes[number] = InvalidInputError(f"the engine refuses the request: {plain(error)}")
        return outcomes

    def _make_room(self) -> dict[int, Exception]:
        """Ends the newest stream if the cache is over its bound. A cache of a fixed size would soon all be resident."""
        metrics = self._pipeline.get_metrics()
        if not self._streams or metrics.kv_cache_size_in_bytes * metrics.cache_usage / 100 <= self._most_cache:
            return {}
        number, handle = self._streams.popitem()
        handle.cancel()
        kind = OverloadedError if self._streams else TooLargeError
        return {number: kind(f"the attention cache is over {self._most_cache} bytes (--max-scratch)")}


def _config(sampling: dict[str, Any]) -> Any:
    own = {name: value for name, value in sampling.items() if name not in ("json_schema", "stop_token_ids")}
    (config := genai.GenerationConfig(**own)).stop_token_ids = set(sampling.get("stop_token_ids", ()))
    if "json_schema" in sampling:
        config.structured_output_config = constraint(sampling["json_schema"])
    return config


class Whisper(_Pipeline):
    batching = Batching(False, "the engine takes one recording at a time", can_be_forced=False)

    def __init__(self, folder: Path, properties: dict[str, Any]) -> None:
        self._folder, self._pipeline = folder, genai.WhisperPipeline(folder, "CPU", **properties)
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
