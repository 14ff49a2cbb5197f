"""Compiles a JSON Schema apart from the streams. The engine would do it within their step, and fail them all."""

import json
import re
import tempfile
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import openvino_genai as genai

from modelpool.runtime.core.errors import InvalidInputError
from modelpool.runtime.engines.faults import plain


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

    def compiled(self, schema: Any) -> Any:
        config = genai.GenerationConfig(max_new_tokens=1)
        config.structured_output_config = constraint = genai.StructuredOutputConfig(json_schema=json.dumps(schema))
        try:
            self._pipeline.generate(ov.Tensor(np.ones((1, 1), np.int64)), config)
        except (RuntimeError, UnicodeDecodeError) as error:  # its message may quote half a character
            text = error.object.decode(errors="replace") if isinstance(error, UnicodeDecodeError) else error
            cause = re.sub(r"^\[[\d:]+\] \S+ ", "", plain(text))
            raise InvalidInputError(f"the engine can't enforce the JSON Schema: {cause}") from error
        return constraint
