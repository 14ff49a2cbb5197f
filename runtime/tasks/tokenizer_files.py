"""Opens a model's tokeniser as transformers would, for which tokenizer_config.json has the last word."""

import os
from typing import Any

from modelpool.runtime.core.errors import LoadError
from modelpool.runtime.sources.pretrained import TOKENIZER_CONFIG
from modelpool.runtime.tasks.config import TaskConfig, unsupported

_WORD_PIECES = ("bert", "distilbert", "electra", "mobilebert", "squeezebert", "mpnet")
_SPELLING = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def open_tokenizer(facts: TaskConfig) -> tuple[Any, str]:
    """Also gives the side that a long text is cut from."""
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # its threads would be outside the CPU budget
    import tokenizers

    config = facts.file(TOKENIZER_CONFIG)
    named = config.get("tokenizer_class", f"{facts.config.get('model_type')}Tokenizer")
    family = named.lower().removesuffix("fast").removesuffix("tokenizer")
    tokenizer = _read(facts, family in _WORD_PIECES[:-1])
    side = config.get("truncation_side") or (tokenizer.truncation or {}).get("direction", "right")
    # The file carries whatever its last user had set.
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.encode_special_tokens = bool(config.get("split_special_tokens"))
    if family in _WORD_PIECES and isinstance(tokenizer.normalizer, tokenizers.normalizers.BertNormalizer):
        for key in _SPELLING.keys() & config.keys():
            setattr(tokenizer.normalizer, _SPELLING[key], config[key])
    if isinstance(tokenizer.pre_tokenizer, tokenizers.pre_tokenizers.ByteLevel) and "add_prefix_space" in config:
        tokenizer.pre_tokenizer.add_prefix_space = bool(config["add_prefix_space"])
    added = {int(number): token for number, token in config.get("added_tokens_decoder", {}).items()}
    for number in sorted(added.keys() - tokenizer.get_added_tokens_decoder().keys()):
        flags = {flag: added[number][flag] for flag in _TOKEN_FLAGS if flag in added[number]}
        tokenizer.add_tokens([tokenizers.AddedToken(content := added[number]["content"], **flags)])
        if tokenizer.token_to_id(content) != number:
            raise unsupported("the added token", content, TOKENIZER_CONFIG)
    if facts.sentence_config().get("do_lower_case"):
        steps = tokenizers.normalizers.Lowercase(), tokenizer.normalizer
        tokenizer.normalizer = tokenizers.normalizers.Sequence([step for step in steps if step is not None])
    return tokenizer, side


def _read(facts: TaskConfig, is_bert: bool) -> Any:
    import tokenizers

    file = next((name for name in ("tokenizer.json", "vocab.txt") if (facts.folder / name).is_file()), None)
    if file is None or (file == "vocab.txt" and (not is_bert or facts.file("added_tokens.json"))):
        raise LoadError("there is no tokenizer.json; the tokeniser's `save_pretrained` writes one")
    facts.decide("tokenizer", (file, file))
    try:
        text = (facts.folder / file).read_text("utf-8-sig")
        if file == "vocab.txt":
            words = text.removesuffix("\n").split("\n")
            text = tokenizers.BertWordPieceTokenizer({word: at for at, word in enumerate(words)}).to_str()
        return tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise LoadError(f"{file} can't be read: {error}") from error
