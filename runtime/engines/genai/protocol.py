"""The names that an export, the server and the engine's worker share, and which models are this engine's."""

import json
from contextlib import suppress
from pathlib import Path

GENERATOR, ENCODER, DECODER = "openvino_model.xml", "openvino_encoder_model.xml", "openvino_decoder_model.xml"
TOKENIZER, DETOKENIZER = "openvino_tokenizer.xml", "openvino_detokenizer.xml"
SAMPLES, SAMPLING = "input_values", "sampling"
"""Inputs. The second holds the fields of the engine's GenerationConfig."""
TOKEN_IDS = "token_ids"
JOINING, LEAVING, STEPPED = "\0joining", "\0leaving", "\0stepped"
"""A run with these takes one step of every stream, after some have joined and left. Each goes by its number."""
WHISPER = "WhisperForConditionalGeneration"
LANGUAGE_MODELS = ("ForCausalLM", "LMHeadModel")


def graph_in(folder: Path) -> str | None:
    """The name of the main graph, if the folder's model generates. One with a chain of modules embeds or ranks."""
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):  # loading it will say what is wrong
        name, modules = json.loads((folder / "config.json").read_bytes())["architectures"][0], folder / "modules.json"
        if not modules.exists() or len(json.loads(modules.read_bytes())) < 2:
            return DECODER if name == WHISPER else GENERATOR if name.endswith(LANGUAGE_MODELS) else None
    return None


def graph_for(model: Path) -> str | None:
    """The same, if this file is that graph, or the weights to export it from."""
    if model.suffix.lower() == ".safetensors":
        return graph_in(model.parent)
    return model.name if model.name in (GENERATOR, DECODER) and graph_in(model.parent) == model.name else None


def files_beside(graph: Path) -> list[Path]:
    graphs = [graph.with_name(name) for name in (TOKENIZER, DETOKENIZER, *[ENCODER] * (graph.name == DECODER))]
    configs = ["config.json", "generation_config.json", *["preprocessor_config.json"] * (graph.name == DECODER)]
    return [*(one.with_suffix(".bin") for one in (graph, *graphs)), *graphs, *map(graph.with_name, configs)]
