"""What transformers' tokenizer classes build. Each keeps the vocabulary of tokenizer.json, but not its steps."""

import json
from dataclasses import dataclass
from typing import Any

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

GENERIC = "TokenizersBackend"
"""The class that takes tokenizer.json as it is."""
_BRACKETS = {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")}
_ANGLES = {f"{role}_token": f"<{role}>" for role in ("unk", "pad", "mask")}
_ANGLES |= {"bos_token": "<s>", "eos_token": "</s>", "cls_token": "<s>", "sep_token": "</s>"}
_END = dict.fromkeys(("unk_token", "eos_token"), "<|endoftext|>")
_BERT = "{cls_token} $A {sep_token} | $B:1 {sep_token}:1"
_ROBERTA = "{cls_token} $A {sep_token} | {sep_token} $B {sep_token}"
_XLM = "{bos_token} $A {eos_token} | {eos_token} $B {eos_token}"
_QWEN_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # fmt: skip  # noqa: E501


@dataclass(frozen=True)
class TokenizerClass:
    algorithm: str
    special_tokens: dict[str, str]
    """Those that it has unless its config names others."""
    template: str | None
    """Where one text goes among the special tokens, then `|` and what a second adds. None keeps the file's."""
    model_types: str
    """The models that get this class if no file names one."""
    gives_types: bool = False
    """Whether the model is told which text of a pair a token is from."""


CLASSES = {
    "Bert": TokenizerClass(
        "WordPiece",
        _BRACKETS,
        _BERT,
        "bert convbert distilbert electra ernie megatron-bert mobilebert nomic_bert squeezebert",
        True,
    ),
    "DistilBert": TokenizerClass("WordPiece", _BRACKETS, _BERT, ""),
    "MPNet": TokenizerClass("WordPiece", _ANGLES | {"unk_token": "[UNK]"}, _ROBERTA, "mpnet"),
    "Roberta": TokenizerClass(
        "BPE", _ANGLES, _ROBERTA, "roberta roberta-prelayernorm bart data2vec-text ibert longformer"
    ),
    "Deberta": TokenizerClass("BPE", _BRACKETS, _ROBERTA, "deberta", True),
    "GPT2": TokenizerClass("BPE", _END, None, "gpt2 gpt_neo gptj opt phi"),
    "Qwen2": TokenizerClass("BPE", _END, None, "qwen2 qwen2_moe qwen3 qwen3_moe"),
    "XLMRoberta": TokenizerClass("Unigram", _ANGLES, _XLM, "xlm-roberta xmod gte jina_embeddings_v3"),
    "Camembert": TokenizerClass("Unigram", _ANGLES, _XLM, "camembert"),
    "Albert": TokenizerClass("Unigram", _BRACKETS | {"unk_token": "<unk>", "pad_token": "<pad>"}, _BERT, "albert"),
    "DebertaV2": TokenizerClass("Unigram", _BRACKETS, _BERT, "deberta-v2", True),
    "T5": TokenizerClass(
        "Unigram", {"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}, "$A </s> | $B </s>", "t5 mt5"
    ),
}
_ALIASES = dict.fromkeys(
    ("ConvBert", "DPRContextEncoder", "DPRQuestionEncoder", "Electra", "MobileBert", "SqueezeBert"), "Bert"
)
_ALIASES |= {"Bart": "Roberta", "Longformer": "Roberta", "MT5": "T5", "PreTrained": GENERIC}
_ALWAYS = {"qwen2": "Qwen2"} | dict.fromkeys(("modernbert", "nystromformer", "umt5", "xlm-roberta-xl"), GENERIC)


def class_name(stated: str | None, model_type: str) -> str:
    """The class that `AutoTokenizer` picks, without "Tokenizer". For some model types, it ignores the stated one."""
    if model_type in _ALWAYS:
        return _ALWAYS[model_type]
    if stated:
        name = stated.removesuffix("Fast").removesuffix("Tokenizer")
        return _ALIASES.get(name, name)
    return next((name for name, known in CLASSES.items() if model_type in known.model_types.split()), model_type)


def rebuild(name: str, saved: Any, config: dict[str, Any]) -> Any:
    """A tokenizer with the class's steps and `saved`'s vocabulary. It has no added tokens yet."""
    tokenizer, algorithm = Tokenizer(saved.model), CLASSES[name].algorithm
    tokenizer.post_processor, tokenizer.decoder = saved.post_processor, saved.decoder
    if algorithm == "WordPiece":
        tokenizer.normalizer = normalizers.BertNormalizer(
            handle_chinese_chars=config.get("tokenize_chinese_chars", True),
            strip_accents=config.get("strip_accents"),
            lowercase=config.get("do_lower_case", True),
        )
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        model = tokenizer.model
        model.unk_token, model.continuing_subword_prefix, model.max_input_chars_per_word = (
            str(config["unk_token"]),
            "##",
            100,
        )
    elif algorithm == "BPE":
        words = [pre_tokenizers.Split(Regex(_QWEN_WORDS), "isolated")] if name == "Qwen2" else []
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=bool(config.get("add_prefix_space")), use_regex=not words)
        tokenizer.normalizer = normalizers.NFC() if name == "Qwen2" else None
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*words, to_bytes])
        tokenizer.model.dropout = None
    else:
        tokenizer.model = _unigram(name, saved, str(config["unk_token"]))
        tokenizer.normalizer, tokenizer.pre_tokenizer = _sentencepiece_steps(name, saved.normalizer, config)
    return tokenizer


def set_template(tokenizer: Any, template: str, special_tokens: dict[str, Any]) -> None:
    single, second = (part.format_map(special_tokens).split() for part in template.split("|"))
    used = {piece.removesuffix(":1") for piece in single + second} - {"$A", "$B"}
    ids = [(token, tokenizer.token_to_id(token)) for token in used]
    tokenizer.post_processor = processors.TemplateProcessing(single, single + second, ids)


def _unigram(name: str, saved: Any, unk_token: str) -> Any:
    """The class has its own id for unknown characters. A vocabulary is slow to rebuild, so only if that differs."""
    wanted = {"XLMRoberta": 3, "Albert": 1, "T5": 2}.get(name) or saved.model.token_to_id(unk_token) or 0
    if [token.id for token in saved.model.tokenize("\U0010ffff")] == [wanted]:
        return saved.model
    return models.Unigram([*map(tuple, json.loads(saved.to_str())["model"]["vocab"])], wanted)


def _sentencepiece_steps(name: str, saved: Any, config: dict[str, Any]) -> tuple[Any, Any]:
    """The normalizer and the pre-tokenizer. Of the saved normalizer, only SentencePiece's character map is kept."""
    saved_steps = saved if isinstance(saved, normalizers.Sequence) else [saved]
    steps = [step for step in saved_steps if isinstance(step, normalizers.Precompiled)][:1]
    lowercase = [normalizers.Lowercase()] if config.get("do_lower_case", name == "Albert") else []
    scheme = "always" if config.get("add_prefix_space", True) or name == "T5" else "never"
    splits = [pre_tokenizers.WhitespaceSplit()]
    if name == "Albert":
        accents = [] if config.get("keep_accents") else [normalizers.NFKD(), normalizers.StripAccents()]
        steps = [normalizers.Replace("``", '"'), normalizers.Replace("''", '"'), *accents, *lowercase, *steps]
    elif name == "DebertaV2":
        strip, spaces = normalizers.Strip(left=False), Regex(" {2,}" if steps else r"\s{2,}|[\n\r\t]")
        collapse = normalizers.Replace(spaces, " ")
        steps = lowercase + ([*steps, strip, collapse] if steps else [collapse, normalizers.NFC(), strip])
        splits = [pre_tokenizers.Punctuation()] if config.get("split_by_punct") else []
        scheme = "always" if scheme == "always" else "first"
    return normalizers.Sequence(steps), pre_tokenizers.Sequence(
        [*splits, pre_tokenizers.Metaspace(prepend_scheme=scheme)]
    )
