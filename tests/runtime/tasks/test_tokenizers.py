"""However a tokenizer's files disagree, the token ids are those of transformers."""

import json
import random
import string

import numpy as np
import pytest
import transformers
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES

from modelpool.runtime import MethodSpec, TensorSpec
from modelpool.runtime.core.settings import TaskSettings
from modelpool.runtime.tasks.reading import find_task
from modelpool.runtime.tasks.tokenizer_classes import CLASSES

SPECIAL = "[PAD] <unk> <pad> [UNK] [CLS] [SEP] [MASK] <s> </s> <mask> <|endoftext|>".split()  # noqa: SIM905
TEXTS = ["A Cat sat. ☂", "  a café \n猫 ``12'' ", "a <mask> [MASK] cat <new> x", "Cat sat <NEW>a  <more> </s>b"]
KINDS = {
    "WordPiece": {"bert": "Bert", "distilbert": "DistilBert", "mpnet": "MPNet", "modernbert": "Bert", "ernie": "Bert"},
    "BPE": {"roberta": "Roberta", "bart": "Bart", "deberta": "Deberta", "gpt2": "GPT2", "qwen3": "Qwen2"},
    "Unigram": {
        "xlm-roberta": "XLMRoberta",
        "camembert": "Camembert",
        "albert": "Albert",
        "deberta-v2": "DebertaV2",
        "t5": "T5",
    },
}
MASKS = {"6": {"content": "[MASK]", "lstrip": True}, "9": {"content": "<mask>", "lstrip": True, "special": True}}
OPTIONS = {
    "do_lower_case": [True, False],
    "strip_accents": [True, False, None],
    "tokenize_chinese_chars": [True, False],
    "keep_accents": [True, False],
    "split_by_punct": [True, False],
    "add_prefix_space": [True, False],
    "add_eos_token": [True],
    "split_special_tokens": [True, False],
    "additional_special_tokens": [["Cat sat"], []],
    "extra_special_tokens": [["<more>"], {}, [], {"image_token": "<more>"}],
    "mask_token": ["<new>", {"__type": "AddedToken", "content": "<mask>", "lstrip": True}],
    "cls_token": ["<s>", "[CLS]"],
    "added_tokens_decoder": [{}, MASKS, MASKS | {"900": {"content": "<new>", "rstrip": True, "normalized": True}}],
    "model_input_names": [["input_ids", "token_type_ids", "attention_mask"], ["input_ids", "attention_mask"]],
}
OLDER_FILES = {
    "added_tokens.json": [{"Cat sat": 900}, {"<new>": 901, "<more>": 900}],
    "special_tokens_map.json": [
        {"mask_token": {"content": "<mask>", "rstrip": True}, "sep_token": "</s>"},
        {"additional_special_tokens": ["<new>"]},
        {"extra_special_tokens": ["<new>"]},
    ],
}
NAMES = ("input_ids", "token_type_ids")
FORWARD = MethodSpec(
    "forward", tuple(TensorSpec(name, "int64", None) for name in NAMES), (TensorSpec("logits", "float32", None),)
)


def saved_tokenizer(algorithm, chance):
    letters = [*string.ascii_letters, *"é.▁12猫\"`'<>[]"]
    if algorithm == "WordPiece":
        model = models.WordPiece(
            {word: at for at, word in enumerate(SPECIAL + letters + [f"##{one}" for one in letters])}, unk_token="[UNK]"
        )
        splits = [pre_tokenizers.BertPreTokenizer(), pre_tokenizers.Whitespace()]
    elif algorithm == "BPE":
        words = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġa", "12"]
        model = models.BPE({word: at for at, word in enumerate(words)}, [("Ġ", "a"), ("1", "2")])
        splits = [pre_tokenizers.ByteLevel(add_prefix_space=one) for one in (True, False)]
    else:
        model = models.Unigram(
            [(word, 0.0) for word in SPECIAL] + [(one, -1.0) for one in letters], unk_id=chance.choice([1, 2, 3])
        )
        splits = [pre_tokenizers.Metaspace(prepend_scheme=one) for one in ("always", "never")]
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = chance.choice(splits)
    tokenizer.normalizer = chance.choice([None, normalizers.Lowercase(), normalizers.BertNormalizer(lowercase=False)])
    tokenizer.post_processor = chance.choice([None, processors.BertProcessing(("[SEP]", 5), ("[CLS]", 4))])
    tokenizer.add_special_tokens(chance.choice([[], SPECIAL, [*SPECIAL, AddedToken("<new>", lstrip=True)]]))
    return tokenizer


def write(folder, model_type, tokenizer, files):
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    for name, content in {"config.json": {"model_type": model_type}, **files}.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def task_of(folder):
    settings = TaskSettings(task="text-classification", max_tokens=200)
    return find_task(folder, settings, FORWARD, lambda _: {"logits": np.zeros((1, 2))})


def assert_same_ids(folder, context):
    task, theirs = task_of(folder), transformers.AutoTokenizer.from_pretrained(folder)
    for texts in (*zip(TEXTS), TEXTS[:2]):
        ours = task.front({name: [text] for name, text in zip(("text", "text_pair"), texts, strict=False)}, {}).runs[0]
        expected = theirs(*texts)
        assert ours["input_ids"][0].tolist() == expected["input_ids"], (texts, context)
        types = expected.get("token_type_ids", [0] * len(expected["input_ids"]))
        assert ours["token_type_ids"][0].tolist() == types, (texts, context)
    for text in TEXTS:
        spans = theirs(text, add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"]
        assert task.front._tokeniser.ids_and_spans(text)[1] == spans, (text, context)


@pytest.mark.parametrize(("algorithm", "model_type"), [(one, kind) for one in KINDS for kind in KINDS[one]])
def test_any_mix_of_files_gives_transformers_ids(tmp_path, algorithm, model_type):
    chance = random.Random(model_type)
    for number in range(60):
        options = {key: chance.choice(values) for key, values in OPTIONS.items() if chance.random() < 0.3}
        stated = chance.choice([None, f"{KINDS[algorithm][model_type]}Tokenizer", "PreTrainedTokenizerFast"])
        options |= {"tokenizer_class": stated} if stated else {}
        files = {name: chance.choice(values) for name, values in OLDER_FILES.items() if chance.random() < 0.3}
        files |= {"tokenizer_config.json": options} if number % 10 else {}
        assert_same_ids(write(tmp_path / str(number), model_type, saved_tokenizer(algorithm, chance), files), files)


def test_each_model_type_gets_transformers_class():
    for name, known in CLASSES.items():
        for model_type in known.model_types.split():
            assert TOKENIZER_MAPPING_NAMES[model_type].removeprefix("Mobile") == f"{name}Tokenizer"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tokenizer_class": "XLNetTokenizer", "do_lower_case": True}, "disagree on do_lower_case"),
        ({"tokenizer_class": "XGLMTokenizer", "add_prefix_space": False}, "disagree on add_prefix_space"),
        ({"tokenizer_class": "BertTokenizer"}, 'the algorithm "Unigram"'),
    ],
)
def test_a_disagreement_that_cannot_be_settled_is_refused(tmp_path, options, cause):
    tokenizer = saved_tokenizer("Unigram", random.Random(0))
    tokenizer.normalizer, tokenizer.pre_tokenizer = None, pre_tokenizers.Metaspace()
    files = {"config.json": {"architectures": ["BertModel"]}, "tokenizer_config.json": options}
    assert cause in find_task(write(tmp_path, "bert", tokenizer, files), TaskSettings(), FORWARD, None)
