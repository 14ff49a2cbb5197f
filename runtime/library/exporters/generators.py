"""Exports a language model, or Whisper, as the stateful graphs that OpenVINO GenAI runs.

transformers lets us supply the attention function. Ours takes the earlier keys and values as inputs of the graph, and
those inputs then become its variables. So any architecture that attends in the usual way needs no code here.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import torch
import transformers
from openvino.op.util import Variable, VariableInfo
from openvino_tokenizers import convert_tokenizer

from modelpool.runtime.core.errors import LoadError, quote
from modelpool.runtime.core.phases import Phases
from modelpool.runtime.engines.contract import LoadOptions
from modelpool.runtime.engines.faults import failing_as
from modelpool.runtime.engines.genai import engine
from modelpool.runtime.engines.genai.protocol import (
    DECODER,
    DETOKENIZER,
    ENCODER,
    GENERATOR,
    SAMPLING,
    TOKEN_IDS,
    TOKENIZER,
)
from modelpool.runtime.library.exporters.original import AWKWARD_TEXTS, NO_REMOTE_CODE, load_weights, save_tokenizer
from modelpool.runtime.sources.pretrained import EXPORT_RECORD, GENERATION_CONFIG, architecture_in
from modelpool.runtime.tasks.tokens import IDS

_ATTENTION = "modelpool"
_UNSUPPORTED = ("softcap", "s_aux", "position_bias", "alibi")
_WINDOWS = {"full_attention": "", "sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}
_TOLERANCE = 1e-3


class Exporter:
    def __init__(self, source: Path, target: Path) -> None:
        self._target, self._attention = target, _Attention()
        transformers.AttentionInterface.register(_ATTENTION, self._attention)
        with failing_as(LoadError, "transformers can't load it"):
            self._model, _ = load_weights(getattr(transformers, architecture_in(source)), source)
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(source, **NO_REMOTE_CODE)
        self._listens = self._model.config.model_type == "whisper"
        save_tokenizer(self._tokenizer, target)
        if not (target / GENERATION_CONFIG).exists():
            self._model.generation_config.save_pretrained(target)

    def write(self) -> None:
        model, ids = self._model, torch.tensor([[1, 2, 3], [4, 5, 6]])
        with failing_as(LoadError, "OpenVINO can't convert it"), torch.no_grad():
            model.set_attn_implementation(_ATTENTION)
            if self._listens:
                features = torch.zeros(2, model.config.num_mel_bins, 2 * model.config.max_source_positions)
                encode: Any = lambda input_features: model.model.encoder(input_features).last_hidden_state  # noqa: E731
                self._save(
                    _traced(
                        model, lambda *given: [encode(*given)], {"input_features": features}, ["last_hidden_state"]
                    ),
                    ENCODER,
                )
                self._save(self._stateful(self._decode, {IDS: ids, "encoder_hidden_states": encode(features)}), DECODER)
            else:
                inputs = {
                    IDS: ids,
                    "attention_mask": torch.ones(2, 5, dtype=torch.long),
                    "position_ids": ids * 0 + torch.arange(2, 5),
                }
                self._save(self._stateful(self._continue, inputs), GENERATOR)
            model.set_attn_implementation("eager")
            # The engine reads its vocabulary from these, to hold an answer to a JSON Schema, or to write Whisper's.
            for name, graph in zip(
                (TOKENIZER, DETOKENIZER), convert_tokenizer(self._tokenizer, with_detokenizer=True), strict=True
            ):
                self._save(graph, name)

    def check(self) -> float:
        """The largest difference from the original, which is also recorded beside the graph."""
        context = self._context()
        with failing_as(LoadError, "the exported graph doesn't run"), torch.no_grad():
            largest = self._check_listening() if self._listens else self._check_continuing(context or 200)
        if not largest <= _TOLERANCE:
            raise LoadError("the exported graph answers differently, so this architecture is not supported")
        record = {"openvino": ov.__version__, "transformers": transformers.__version__, "largest_difference": largest}
        (self._target / EXPORT_RECORD).write_text(json.dumps(record | {"max_tokens": context}))
        return largest

    def _context(self) -> int | None:
        """Ours is the only mask, so the context ends where the model's own would begin to hide a token."""
        config = self._model.config
        names = ["max_position_embeddings", "window_size"]
        for kind in set(getattr(config, "layer_types", None) or ["sliding_attention"]):
            if kind not in _WINDOWS:
                raise LoadError(f"layers of the type {quote(kind)} are not supported")
            names.append(_WINDOWS[kind])
        limits = [*(getattr(config, name, None) for name in names), *self._attention.windows]
        rope = getattr(config, "rope_parameters", None) or {}
        limits += [rope.get("original_max_position_embeddings")] * (rope.get("rope_type") == "longrope")
        return min(filter(None, limits), default=None)

    def _check_continuing(self, context: int) -> float:
        """Has the engine continue some texts. Returns how far below the original's best logit its choices were."""
        runner, largest = engine.load(self._target / GENERATOR, LoadOptions(), Phases()).runner(), 0.0
        for text in AWKWARD_TEXTS:
            prompt = self._tokenizer(text)[IDS][: min(150, context - 8)]
            given = {IDS: np.array([prompt]), SAMPLING: {"max_new_tokens": 8, "ignore_eos": True}}
            chosen = runner.run("forward", given, ())[TOKEN_IDS][0].tolist()
            logits = self._model(torch.tensor([prompt + chosen])).logits[0, len(prompt) - 1 : -1]
            largest = max(largest, float((logits.amax(1) - logits[range(len(chosen)), chosen]).max()))
        return largest

    def _check_listening(self) -> float:
        """Gives the decoder its tokens in two parts, so that it must remember the first."""
        config, core = self._model.config, ov.Core()
        features, ids = torch.randn(1, config.num_mel_bins, 2 * config.max_source_positions), torch.arange(1, 5)[None]
        encoder, decoder = (
            core.compile_model(self._target / name, "CPU", engine.EXACTLY) for name in (ENCODER, DECODER)
        )
        given = {"encoder_hidden_states": encoder(features.numpy())[0], "beam_idx": np.zeros(1, np.int32)}
        request = decoder.create_infer_request()
        _, last = (request.infer(given | {IDS: part.numpy()})[0] for part in (ids[:, :3], ids[:, 3:]))
        expected = self._model(input_features=features, decoder_input_ids=ids).logits[0, -1].numpy()
        return float(np.abs(last[0, -1] - expected).max() / max(1, np.abs(expected).max()))

    def _continue(self, ids: Any, _mask: Any, positions: Any) -> Any:
        self._attention.positions = positions
        return self._model(input_ids=ids, position_ids=positions, use_cache=False).logits

    def _decode(self, ids: Any, heard: Any) -> Any:
        earlier = self._attention.past[0].shape[2] if self._attention.past else 0
        self._attention.positions = positions = torch.arange(earlier, earlier + ids.shape[1])[None].expand_as(ids)
        decoded = self._model.model.decoder(ids, encoder_hidden_states=heard, position_ids=positions, use_cache=False)
        return self._model.proj_out(decoded.last_hidden_state)

    def _stateful(self, call: Callable[..., Any], inputs: dict[str, Any]) -> Any:
        attention, count = self._attention, len(inputs)
        attention.begin([], None)
        call(*inputs.values())
        if not (samples := attention.present):
            raise LoadError(f"{quote(type(self._model).__name__)} doesn't attend in a way that is supported")
        is_fixed = attention.is_fixed

        def with_the_past(*given: Any) -> list[Any]:
            attention.begin([*given[count + 1 :]], given[count])
            return [call(*given[:count]), *attention.present]

        past = {f"past.{at}": one if is_fixed[at] else one[:, :, :2] for at, one in enumerate(samples)}
        outputs = ["logits", *(f"present.{at}" for at in range(len(past)))]
        graph = _traced(
            self._model, with_the_past, inputs | {"beam_idx": torch.arange(2, dtype=torch.int32)} | past, outputs
        )
        attention.positions = None
        return _with_variables(graph, count + 1, is_fixed)

    def _save(self, graph: Any, name: str) -> None:
        ov.save_model(graph, self._target / name, compress_to_fp16=False)


class _Attention:
    """Each tensor of `past` and `present` is one layer's keys or values, as [batch, heads, tokens, size]."""

    positions: Any = None

    def __init__(self) -> None:
        self.windows: set[int | None] = set()

    def begin(self, past: list[Any], beams: Any) -> None:
        self.past, self._beams = past, beams
        self.present: list[Any] = []
        self.is_fixed: list[bool] = []
        """Whether each comes from an encoder, and so is computed only once."""

    def __call__(self, module: Any, query: Any, key: Any, value: Any, _mask: Any, **options: Any) -> tuple[Any, None]:
        if unsupported := [name for name in _UNSUPPORTED if options.get(name) is not None]:
            raise LoadError(f"attention with {unsupported[0]} is not supported")
        self.windows.add(options.get("sliding_window"))
        mask = None
        if self.positions is not None:
            is_causal = getattr(module, "is_causal", True)
            key, value = (self._with_its_past(one, is_causal, query.shape[1]) for one in (key, value))
            is_seen = torch.arange(key.shape[2]) <= self.positions[:, None, :, None]
            mask = torch.where(is_seen, 0.0, torch.finfo(torch.float32).min) if is_causal else None
        heard = torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, scale=options.get("scaling"))
        return heard.transpose(1, 2), None

    def _with_its_past(self, new: Any, is_causal: bool, heads: int) -> Any:
        past = self.past[len(self.present)] if self.past else None
        whole = new if past is None else torch.cat([past.index_select(0, self._beams), new], -2) if is_causal else past
        self.present.append(whole if is_causal else new)
        self.is_fixed.append(not is_causal)
        heads, own, size = int(heads), int(new.shape[1]), int(new.shape[3])
        if heads == own:
            return whole
        rows, tokens = whole.shape[0], whole.shape[2]
        return whole[:, :, None].expand(rows, own, heads // own, tokens, size).reshape(rows, heads, tokens, size)


class _Function(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: Any, call: Callable[..., list[Any]]) -> None:
        super().__init__()
        self.model, self._call = model, call

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        return tuple(self._call(*tensors))


def _traced(model: Any, call: Callable[..., list[Any]], inputs: dict[str, Any], outputs: list[str]) -> Any:
    """The first axis is free, and so is that of the tokens."""
    shapes: dict[int, Any] = {1: lambda _: [-1], 2: lambda _: [-1, -1], 3: lambda shape: [-1, *shape[1:]]}
    shapes[4] = lambda shape: [-1, shape[1], -1, shape[3]]
    script = torch.jit.trace(_Function(model, call).eval(), tuple(inputs.values()), check_trace=False)
    described = [ov.PartialShape(shapes[one.ndim](one.shape)) for one in inputs.values()]
    graph = ov.convert_model(script, example_input=tuple(inputs.values()), input=described)
    for port, name in zip([*graph.inputs, *graph.outputs], [*inputs, *outputs], strict=True):
        port.get_tensor().set_names({name})
    for parameter, name in zip(graph.get_parameters(), inputs, strict=True):
        parameter.set_friendly_name(name)
    return graph


def _with_variables(graph: Any, kept: int, is_fixed: list[bool]) -> Any:
    """Each past input and its present output become one variable, which begins empty or with the encoder's tensor."""
    parameters, (logits, *results), writes = graph.get_parameters(), graph.get_results(), []
    rows = ops.gather(ops.shape_of(parameters[0]), [0], 0)
    for past, result, fixed in zip(parameters[kept:], results, is_fixed, strict=True):
        info, shape, present = VariableInfo(), past.get_partial_shape(), result.input_value(0)
        info.data_shape, info.data_type, info.variable_id = shape, ov.Type.f32, past.get_friendly_name()
        empty = ops.concat([rows, np.array([shape[1].get_length(), 0, shape[3].get_length()])], 0)
        first, variable = present if fixed else ops.broadcast(np.float32(0), empty).output(0), Variable(info)
        past.output(0).replace(read := ov.op.read_value(first, variable).output(0))
        writes.append(ov.op.assign((read if fixed else present).get_node(), variable))
    return ov.Model([logits], writes, parameters[:kept], "model")
