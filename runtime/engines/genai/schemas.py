"""Compiles JSON Schemas apart from the streams. The engine would do it within their step, and stall or fail them."""

import json
import re
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import openvino_genai as genai

from modelpool.runtime.core.errors import InvalidInputError
from modelpool.runtime.core.specs import Values
from modelpool.runtime.engines.faults import plain
from modelpool.runtime.engines.genai.protocol import SAMPLING


def constraint(schema: Any) -> Any:
    return genai.StructuredOutputConfig(json_schema=json.dumps(schema))


class SchemaQueue:
    """Holds streams back while a thread compiles their schemas, which can take seconds.

    The engine has one lock for compiling, which a step also takes until its streams with a schema have begun.
    So a round of compiling starts only when asked, and no stream leaves before the whole round has ended.
    """

    def __init__(self, tokenizer: Any) -> None:
        self.held: dict[int, Values] = {}
        self.seen: set[int] = set()
        """The hash of each schema. The tokenizer keeps them all compiled, for as long as it lasts."""
        self._tokenizer, self._thread = tokenizer, ThreadPoolExecutor(1, "schemas")
        self._compiler: SchemaCompiler | None = None
        self._round: dict[int, Future[None]] = {}

    def start_round(self) -> None:
        if not self._round:
            self._round = {number: self._thread.submit(self._compile, inputs) for number, inputs in self.held.items()}

    def discard(self, number: int) -> None:
        self.held.pop(number, None)
        if number in self._round:
            self._round[number].cancel()

    def take(self, timeout: float) -> dict[int, Values | BaseException]:
        """The inputs or the error of each stream in the round, if it ends in time."""
        if wait(self._round.values(), timeout).not_done:
            return {}
        ended, self._round = self._round, {}
        released = {number: self.held.pop(number) for number in ended.keys() & self.held.keys()}
        return {number: ended[number].exception() or released[number] for number in sorted(released)}

    def _compile(self, inputs: Values) -> None:
        self._compiler = self._compiler or SchemaCompiler(self._tokenizer)
        self._compiler.compile(schema := inputs[SAMPLING]["json_schema"])
        self.seen.add(hash(repr(schema)))


class SchemaCompiler:
    """The engine compiles only as it generates, so this has a model of one node. The tokenizer keeps the result."""

    def __init__(self, tokenizer: Any) -> None:
        ids, mask = (ops.parameter([-1, -1], np.int64, name=name) for name in ("input_ids", "attention_mask"))
        shape = np.array([1, 1, max(tokenizer.get_vocab().values()) + 1])
        logits = ops.broadcast(ops.convert(ops.reduce_max(ids, [0, 1]), np.float32), shape)
        logits.output(0).set_names({"logits"})
        with tempfile.TemporaryDirectory(prefix="modelpool-") as folder:
            graph = ov.Model([logits], [ids, mask, ops.parameter([-1], np.int32, name="beam_idx")])
            ov.save_model(graph, f"{folder}/openvino_model.xml")
            self._pipeline = genai.LLMPipeline(folder, tokenizer, "CPU", ATTENTION_BACKEND="SDPA")

    def compile(self, schema: Any) -> None:
        config = genai.GenerationConfig(max_new_tokens=1)
        config.structured_output_config = constraint(schema)
        try:
            self._pipeline.generate(ov.Tensor(np.ones((1, 1), np.int64)), config)
        except (RuntimeError, UnicodeDecodeError) as error:  # its message may quote half a character
            text = error.object.decode(errors="replace") if isinstance(error, UnicodeDecodeError) else error
            cause = re.sub(r"^\[[\d:]+\] \S+ ", "", plain(text))
            raise InvalidInputError(f"the engine can't enforce the JSON Schema: {cause}") from error
