"""Opens a model's tokenizer as transformers does, also where the tokenizer's files disagree with one another."""

import os
from typing import Any, NamedTuple

from tokenizers import AddedToken, Tokenizer, models, normalizers, processors

from modelpool.runtime.core.errors import LoadError, quote
from modelpool.runtime.sources.pretrained import TOKENIZER_CONFIG, was_exported
from modelpool.runtime.tasks.config import TaskConfig, unsupported
from modelpool.runtime.tasks.tokenizer_classes import CLASSES, GENERIC, class_name, rebuild, set_template

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_ROLES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_EXTRA, _ADDITIONAL = "extra_special_tokens", "additional_special_tokens"


class OpenedTokenizer(NamedTuple):
    tokenizer: Any
    """It neither pads nor truncates."""
    truncation_side: str
    gives_types: bool
    """If not, the model's `token_type_ids` are all 0."""


def open_tokenizer(config: TaskConfig) -> OpenedTokenizer:
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # its threads would be outside the CPU budget
    options = config.file(TOKENIZER_CONFIG)
    known = CLASSES.get(name := _class_name(config))
    tokenizer = saved = _read(config, known is not None and known.algorithm == "WordPiece")
    side = options.get("truncation_side") or (saved.truncation or {}).get("direction", "right")
    named, extra = _special_tokens(config, known.special_tokens if known else {})
    if known:
        if (algorithm := type(saved.model).__name__) != known.algorithm:
            raise unsupported(f"for {name}Tokenizer, the algorithm", algorithm, "tokenizer.json")
        tokenizer = rebuild(name, saved, options | named)
    elif name != GENERIC and not was_exported(config.folder):  # an export saves what transformers built
        _check_agreement(saved, options, name)
    _add_tokens(tokenizer, _added_tokens(config, saved, [*named.values(), *extra]), named, extra)
    if name == "Qwen2":  # which resets its special tokens' flags
        tokenizer.add_tokens([AddedToken(str(token), special=True) for token in (*named.values(), *extra)])
    if known and known.template and not (name == "Albert" and saved.post_processor):
        set_template(tokenizer, known.template, named)
    # A token's span leaves out the space before it.
    if name == "MPNet" or (name == "Roberta" and options.get("trim_offsets", True)):
        has_prefix = name == "Roberta" and bool(options.get("add_prefix_space"))
        trim = processors.ByteLevel(add_prefix_space=has_prefix, trim_offsets=True)
        tokenizer.post_processor = processors.Sequence([trim, tokenizer.post_processor])
    # The file carries whatever its last user had set.
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.encode_special_tokens = bool(options.get("split_special_tokens"))
    if config.sentence_config.get("do_lower_case"):
        steps = normalizers.Lowercase(), tokenizer.normalizer
        tokenizer.normalizer = normalizers.Sequence([step for step in steps if step is not None])
    if "model_input_names" in options:
        return OpenedTokenizer(tokenizer, side, "token_type_ids" in options["model_input_names"])
    return OpenedTokenizer(tokenizer, side, known.gives_types if known else name != GENERIC)


def special_tokens_by_role(config: TaskConfig) -> dict[str, str]:
    """Such as `eos_token`."""
    known = CLASSES.get(_class_name(config))
    named, _ = _special_tokens(config, known.special_tokens if known else {})
    return {role: str(token) for role, token in named.items()}


def _class_name(config: TaskConfig) -> str:
    stated = config.file(TOKENIZER_CONFIG).get("tokenizer_class") or config.model.get("tokenizer_class")
    return class_name(stated, str(config.model.get("model_type")))


def _read(config: TaskConfig, is_wordpiece: bool) -> Any:
    file = next((name for name in ("tokenizer.json", "vocab.txt") if (config.folder / name).is_file()), None)
    if file is None or (file == "vocab.txt" and not is_wordpiece):
        raise LoadError("there is no tokenizer.json; the tokeniser's `save_pretrained` writes one")
    config.decide("tokenizer", (file, file))
    try:
        text = (config.folder / file).read_text("utf-8-sig")
        if file == "vocab.txt":
            return Tokenizer(
                models.WordPiece({word: at for at, word in enumerate(text.removesuffix("\n").split("\n"))})
            )
        return Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise LoadError(f"{file} can't be read: {error}") from error


def _check_agreement(saved: Any, options: dict[str, Any], name: str) -> None:
    """For a class that is not in `CLASSES`, tokenizer.json is used as it is, so the config must not contradict it."""
    text = saved.normalizer.normalize_str("A") if saved.normalizer else "A"
    text = saved.pre_tokenizer.pre_tokenize_str(text)[0][0] if saved.pre_tokenizer else text
    for key, actual in (("do_lower_case", "a" in text), ("add_prefix_space", len(text) > 1)):
        if options.get(key) not in (None, actual):
            raise LoadError(
                f"{TOKENIZER_CONFIG} and tokenizer.json disagree on {key}, for the class {quote(name)}; "
                "`modelpool export` writes a tokenizer.json that settles it"
            )


def _special_tokens(config: TaskConfig, defaults: dict[str, str]) -> tuple[dict[str, Any], list[Any]]:
    """Those with a role, such as `cls_token`, and the others."""
    given = config.file(TOKENIZER_CONFIG)
    if _ADDITIONAL in given and not given.get(_EXTRA):
        given[_EXTRA] = given.pop(_ADDITIONAL)
    if isinstance(given.get(_EXTRA), dict):
        given |= given.pop(_EXTRA)
    if "added_tokens_decoder" not in given:  # which replaced the older files
        older = config.file("special_tokens_map.json")
        if isinstance(more := older.pop(_EXTRA, None), list):
            older[_EXTRA] = (given.get(_EXTRA) or []) + more
        given |= older | (more if isinstance(more, dict) else {})
    named = dict.fromkeys(_ROLES) | defaults | {key: token for key, token in given.items() if key.endswith("_token")}
    if _class_name(config) in ("Camembert", "MPNet") and isinstance(named["mask_token"], str):
        named["mask_token"] = {"content": named["mask_token"], "lstrip": True}  # it takes the space before it
    return (
        {role: _token(token, special=True) for role, token in named.items() if isinstance(token, str | dict)},
        [_token(token, special=True) for token in given.get(_EXTRA, given.get(_ADDITIONAL)) or []],
    )


def _added_tokens(config: TaskConfig, saved: Any, special: list[Any]) -> list[Any]:
    """In the order of their ids. If the config lists them, no other file counts."""
    if (listed := config.file(TOKENIZER_CONFIG).get("added_tokens_decoder")) is not None:
        by_id = {int(number): _token(token) for number, token in listed.items()}
    else:
        texts, older = set(map(str, special)), config.file("added_tokens.json")
        by_id = {number: AddedToken(text, special=text in texts) for text, number in older.items()}
        by_id |= saved.get_added_tokens_decoder()
    return [by_id[number] for number in sorted(by_id)]


def _add_tokens(tokenizer: Any, added: list[Any], named: dict[str, Any], extra: list[Any]) -> None:
    with_roles = set(map(str, named.values()))
    for token in added:
        token.special = token.special or str(token) in with_roles
    tokenizer.add_tokens(added)
    present = set(map(str, tokenizer.get_added_tokens_decoder().values()))
    tokenizer.add_tokens([token for token in (*named.values(), *extra) if str(token) not in present])


def _token(given: str | dict[str, Any], **flags: bool) -> Any:
    if isinstance(given, str):
        return AddedToken(given, **flags)
    return AddedToken(given["content"], **{flag: given[flag] for flag in _TOKEN_FLAGS if flag in given} | flags)
