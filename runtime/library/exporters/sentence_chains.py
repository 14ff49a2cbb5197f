"""A whole chain of sentence-transformers' modules, from token ids to a vector or a score."""

from functools import partial
from pathlib import Path
from typing import Any

import sentence_transformers
import torch

from modelpool.runtime.library.exporters.original import (
    AWKWARD_TEXTS,
    LONGEST_CHECKED,
    NO_REMOTE_CODE,
    Network,
    Original,
    load_weights,
    sample_texts,
    save_tokenizer,
)
from modelpool.runtime.sources.pretrained import SENTENCE_MODEL_CONFIG, ends_by_normalising, first_module, read_json
from modelpool.runtime.tasks.config import SENTENCE_VECTOR
from modelpool.runtime.tasks.tokens import IDS, MASK, POOLED, TYPES

_MOST_STATIC_TOKENS = 2**16  # the library has no limit, but each token's vector takes memory


def open_original(source: Path, target: Path) -> Original:
    config = read_json(source, SENTENCE_MODEL_CONFIG)
    kind = config.get("model_type") or "SentenceTransformer"
    exactly = {"dtype": "float32", "attn_implementation": "eager"}
    model = getattr(sentence_transformers, kind)(str(source), device="cpu", model_kwargs=exactly, **NO_REMOTE_CODE)
    model, ranks = model.float().eval(), kind == "CrossEncoder"
    modules = [*model][: -1 if ends_by_normalising(source) else None]  # a request may ask not to normalise
    if is_static := type(first := modules[0]).__name__ == "StaticEmbedding":
        first.tokenizer.save(str(target / "tokenizer.json"))
        longest = (first.tokenizer.truncation or {}).get("max_length", _MOST_STATIC_TOKENS)
        modules[0] = partial(_mean_of_vectors, first.embedding)
    else:
        load_weights(type(first.model), first_module(source))  # which refuses a file that lacks some
        save_tokenizer(first.tokenizer, target)
        longest, first.model.config.use_cache = model.max_seq_length, False
    modules = [partial(_splade, one) if type(one).__name__ == "SpladePooling" else one for one in modules]
    leaves_out_prompt = not all(getattr(module, "include_prompt", True) for module in modules)
    samples, constants = [], {}
    for texts in sample_texts(min(longest, LONGEST_CHECKED)):
        features = _padded(first.tokenizer, texts) if is_static else model.preprocess(_rows(texts, ranks))
        constants = {name: value for name, value in features.items() if not torch.is_tensor(value)}
        sample = {name: features[name] for name in (IDS, MASK, TYPES) if name in features}
        if sample[IDS].numel():
            samples.append(sample | ({POOLED: sample[MASK].clone()} if leaves_out_prompt else {}))
    output = "logits" if ranks else SENTENCE_VECTOR

    def call(**features: Any) -> dict[str, Any]:
        pooled, features = features.pop(POOLED, None), features | constants
        for module in modules:
            features = module(features) if getattr(module, "include_prompt", True) else _pool(module, features, pooled)
        return {output: features["scores" if ranks else SENTENCE_VECTOR]}

    network = Network(model, call, [output], samples, {1: "tokens"})
    return Original(
        [network], {"whole": True, "max_tokens": longest}, _answers(model, ranks, config.get("prompts") or {})
    )


def _rows(texts: list[str], ranks: bool) -> list[Any]:
    return [("Where did it rain?", text) for text in texts] if ranks else texts


def _answers(model: Any, ranks: bool, prompts: dict[str, str]) -> list[tuple[dict[str, Any], Any]]:
    if ranks:
        return [({"query": pair[0], "text": pair[1]}, model.predict([pair])) for pair in _rows([*AWKWARD_TEXTS], True)]
    options = [{}, *({"prompt_name": name} for name, prompt in prompts.items() if prompt)][:3]
    rows = [{"text": text, **chosen} for text in AWKWARD_TEXTS for chosen in options]
    encode = partial(model.encode, convert_to_tensor=True)
    return [(row, encode([row["text"]], prompt_name=row.get("prompt_name")).to_dense().numpy()) for row in rows]


def _padded(tokenizer: Any, texts: list[str]) -> dict[str, Any]:
    rows = [torch.tensor(one.ids, dtype=torch.long) for one in tokenizer.encode_batch(texts, add_special_tokens=False)]
    pad = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
    return {IDS: pad(rows), MASK: pad([*map(torch.ones_like, rows)])}


def _mean_of_vectors(bag: Any, features: dict[str, Any]) -> dict[str, Any]:
    """An EmbeddingBag takes all its rows in one list, and so couldn't be batched."""
    mask = features[MASK][..., None].float()
    total = (torch.nn.functional.embedding(features[IDS], bag.weight) * mask).sum(1)
    return features | {SENTENCE_VECTOR: total / mask.sum(1).clamp(min=1)}


def _splade(pooling: Any, features: dict[str, Any]) -> dict[str, Any]:
    """The library loops over the tokens, which would fix their number."""
    weights = (features["token_embeddings"] * features[MASK][..., None]).relu().log1p()
    weights = weights.log1p() if pooling.activation_function == "log1p_relu" else weights
    return features | {SENTENCE_VECTOR: weights.amax(1) if pooling.pooling_strategy == "max" else weights.sum(1)}


def _pool(pooling: Any, features: dict[str, Any], mask: Any) -> Any:
    """The library takes the prompt's length as a Python number, which an export would fix."""
    pooling._exclude_prompt_from_mask = lambda *_: mask
    return pooling(features | {"prompt_length": 1})
