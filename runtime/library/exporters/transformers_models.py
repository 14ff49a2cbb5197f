"""A text, image or audio model of transformers' or timm's, with its head."""

import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from modelpool.runtime.core.errors import LoadError, quote
from modelpool.runtime.library.exporters.original import (
    LONGEST_CHECKED,
    NO_REMOTE_CODE,
    Network,
    Original,
    load_weights,
    sample_images,
    sample_texts,
    save_tokenizer,
)
from modelpool.runtime.sources.pretrained import CONFIG, architecture_in, modules_in, read_json

_OUTPUTS = ("logits", "pred_boxes", "start_logits", "end_logits", "last_hidden_state", "pooler_output")


def open_original(source: Path, target: Path) -> Original:
    model, lacks_pooler = load_weights(_class_of(source), source)
    if (takes := model.main_input_name) == "input_ids":
        save_tokenizer(tokenizer := transformers.AutoTokenizer.from_pretrained(source, **NO_REMOTE_CODE), target)
        samples, axes = [*_tokens(model, tokenizer)], {1: "tokens"}
    elif takes == "pixel_values":
        processor = transformers.AutoImageProcessor.from_pretrained(source, **NO_REMOTE_CODE)
        samples = [{takes: processor(images, return_tensors="pt")[takes]} for images in sample_images()]
        axes = {2: "height", 3: "width"} if len({one[takes].shape[1:] for one in samples}) > 1 else {}
    elif takes == "input_values":
        noise = torch.Generator().manual_seed(0)
        samples = [{takes: torch.randn(shape, generator=noise)} for shape in ((2, 8000), (1, 401), (1, 50_001))]
        axes = {1: "samples"}
    else:
        raise LoadError(f"only models that take tokens, pixels or a waveform are exported, and it takes {takes}")
    with torch.no_grad():
        given = model(**samples[0])
    outputs = [name for name in _OUTPUTS if given.get(name) is not None]
    if "last_hidden_state" not in outputs[:1]:  # a head's own outputs are all that its callers read
        outputs = [name for name in outputs if name not in _OUTPUTS[-2:]]
    elif lacks_pooler or takes != "pixel_values":
        outputs = outputs[:1]
    # timm keeps ImageNet's labels in the library.
    record = {"id2label": model.config.id2label} if model.config.model_type == "timm_wrapper" else {}
    return Original([Network(model, model, outputs, samples, axes)], record)


def _class_of(source: Path) -> Any:
    config, name = read_json(source, CONFIG), architecture_in(source)
    if not name:
        return (
            transformers.TimmWrapperForImageClassification
            if config.get("num_classes")
            else transformers.TimmWrapperModel
        )
    if not hasattr(transformers, name):
        raise LoadError(f"{quote(name)} needs the repository's own code, which is never run")
    is_encoder = name.endswith(("ForMaskedLM", "ForPreTraining")) or "Pooling" in dict(modules_in(source))
    return transformers.AutoModel if is_encoder and not name.endswith("EncoderModel") else getattr(transformers, name)


def _tokens(model: Any, tokenizer: Any) -> Iterator[dict[str, Any]]:
    parameters = inspect.signature(model.forward).parameters
    positions = getattr(model.config, "max_position_embeddings", 0) - 2
    longest = min(tokenizer.model_max_length, LONGEST_CHECKED, positions if positions > 0 else LONGEST_CHECKED)
    for texts in sample_texts(longest):
        pairs = texts[::-1] if len(texts) > 3 else None
        encoded = tokenizer(texts, pairs, padding=True, truncation=True, max_length=longest, return_tensors="pt")
        if encoded["input_ids"].numel():  # with no special tokens, an empty text has none at all
            yield {name: tensor for name, tensor in encoded.items() if name in parameters}
