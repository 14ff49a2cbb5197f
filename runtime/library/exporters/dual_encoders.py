"""CLIP and SigLIP: an encoder for texts and one for images, joined in a graph that runs one of them."""

import string
from pathlib import Path
from typing import Any

import onnx
import tokenizers
import torch
import transformers
from onnx import TensorProto, helper
from tokenizers import Regex, normalizers

from modelpool.runtime.core.errors import LoadError
from modelpool.runtime.library.exporters.original import (
    AWKWARD_TEXTS,
    NO_REMOTE_CODE,
    Network,
    Original,
    as_png,
    load_weights,
    sample_images,
    sample_texts,
    save_tokenizer,
)
from modelpool.runtime.sources.pretrained import MODULES, architecture_in, first_module, modules_in
from modelpool.runtime.tasks.config import SENTENCE_VECTOR
from modelpool.runtime.tasks.multimodal import PIXELS
from modelpool.runtime.tasks.tokens import IDS


def open_original(source: Path, target: Path) -> Original:
    if others := [kind for kind, _ in modules_in(source)[1:] if kind != "Normalize"]:
        raise LoadError(f"after two encoders, the module {others[0]} in {MODULES} is not supported")
    normalises, source = len(modules_in(source)) > 1, first_module(source)
    model, _ = load_weights(getattr(transformers, architecture_in(source)), source)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, **NO_REMOTE_CODE)
    processor = transformers.AutoImageProcessor.from_pretrained(source, backend="pil", **NO_REMOTE_CODE)
    if hasattr(tokenizer, "sp_model"):
        _from_sentencepiece(tokenizer).save(str(target / "tokenizer.json"))
    else:
        save_tokenizer(tokenizer, target)
    is_padded, length = model.config.model_type == "siglip", model.config.text_config.max_position_embeddings
    cut = {"padding": "max_length" if is_padded else True, "truncation": True, "max_length": length}

    def tokens(texts: list[str]) -> dict[str, Any]:
        return {IDS: tokenizer(texts, return_tensors="pt", padding_side="right", **cut)[IDS]}

    def pixels(images: list[Any]) -> dict[str, Any]:
        return {PIXELS: processor(images, return_tensors="pt")[PIXELS]}

    def embed(**inputs: Any) -> dict[str, Any]:
        encoder = model.get_text_features if IDS in inputs else model.get_image_features
        return {SENTENCE_VECTOR: encoder(**inputs).pooler_output}

    def answer(inputs: dict[str, Any]) -> Any:
        vectors = embed(**inputs)[SENTENCE_VECTOR].detach()
        return (torch.nn.functional.normalize(vectors) if normalises else vectors).numpy()

    answers: list[tuple[dict[str, Any], Any]] = [({"text": text}, answer(tokens([text]))) for text in AWKWARD_TEXTS]
    answers += [({"image": as_png(images[0])}, answer(pixels(images[:1]))) for images in sample_images()]
    networks = [
        Network(model, embed, [SENTENCE_VECTOR], [*map(tokens, sample_texts(length))], {1: "tokens"}),
        Network(model, embed, [SENTENCE_VECTOR], [*map(pixels, sample_images())], {}),
    ]
    record = {"whole": True, "max_tokens": length, "pad_id": tokenizer.pad_token_id if is_padded else None}
    return Original(networks, record, answers)


def join(texts: Path, images: Path, target: Path) -> None:
    """Takes the two graphs' place. Their weights stay in their own files."""
    weights: list[TensorProto] = []
    branches, models = [], [onnx.load(path, load_external_data=False) for path in (texts, images)]
    for path, model in zip((texts, images), models, strict=True):
        graph = onnx.compose.add_prefix_graph(model.graph, prefix := f"{path.stem}.")
        (taken,) = (one.name for one in graph.input)
        nodes = [helper.make_node("Identity", [taken.removeprefix(prefix)], [taken], taken), *graph.node]
        branches.append(helper.make_graph(nodes, path.stem, [], graph.output))
        weights += graph.initializer
        path.unlink()
    nodes = [
        helper.make_node("Size", [IDS], ["token_count"], "token_count"),
        helper.make_node("Cast", ["token_count"], ["is_text"], "is_text", to=TensorProto.BOOL),
        helper.make_node(
            "If", ["is_text"], [SENTENCE_VECTOR], "encoder", then_branch=branches[0], else_branch=branches[1]
        ),
    ]
    inputs = [
        helper.make_tensor_value_info(IDS, TensorProto.INT64, ["batch", "tokens"]),
        helper.make_tensor_value_info(PIXELS, TensorProto.FLOAT, ["batch", 3, "height", "width"]),
    ]
    graph = helper.make_graph(nodes, "encoders", inputs, models[0].graph.output, weights)
    joined = helper.make_model(graph, opset_imports=models[0].opset_import, ir_version=models[0].ir_version)
    target.write_bytes(joined.SerializeToString())


def _from_sentencepiece(siglips: Any) -> Any:
    """transformers has only a Python tokenizer for the first SigLIP. It drops punctuation before it splits a text.

    Here a special token in a user's text, such as `</s>`, stays text.
    """
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    (saved := ModelProto()).ParseFromString(siglips.sp_model.serialized_model_proto())
    pieces = [(one.piece, one.score) for one in saved.pieces]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, siglips.unk_token_id))
    punctuation = Regex("[" + "".join(f"\\{mark}" for mark in string.punctuation) + "]")
    final_sigma = normalizers.Replace(Regex(r"(?<=\p{L})\u03a3(?!\p{L})"), "\N{GREEK SMALL LETTER FINAL SIGMA}")
    characters = saved.normalizer_spec.precompiled_charsmap
    tokenizer.normalizer = normalizers.Sequence(
        [
            *([final_sigma, normalizers.Lowercase()] if siglips.do_lower_case else []),
            normalizers.Replace(punctuation, ""),
            *([normalizers.Precompiled(characters)] if characters else []),
            normalizers.Replace(Regex(r"\s+"), " "),
            normalizers.Strip(),
        ]
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    end = siglips.eos_token, siglips.eos_token_id
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(f"$A {end[0]}", special_tokens=[end])
    return tokenizer
