"""Whatever a model's config files say, the answer is its library's, or there is no task."""

import io
import json
import random
import shutil

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from PIL import Image
from sentence_transformers import CrossEncoder, SentenceTransformer

from modelpool.runtime import InvalidInputError, LoadError, MethodSpec, TensorSpec, load
from modelpool.runtime.core.settings import TaskSettings
from modelpool.runtime.library.export import export
from modelpool.runtime.tasks.config import TaskConfig
from modelpool.runtime.tasks.image_configs import PROCESSORS
from modelpool.runtime.tasks.images import ImageProcessor
from support import tasks
from support.samples import photo, saved

PICTURES = [saved(photo().resize(size), "PNG") for size in ((61, 40), (33, 90))]
CHOICES = {
    "size": [31, 48, 390, [30, 41], {"height": 37, "width": 28}, {"shortest_edge": 35}, None],
    "crop_size": [24, 55, [21, 50], {"height": 45, "width": 20}, None],
    "default_to_square": [True, False, None],
    "do_center_crop": [True, True, False, None],
    "crop_pct": [0.7, 1.1, None],
    "resample": [0, 1, 2, 3, 4, None],
    "do_rescale": [True, False, None],
    "rescale_factor": [0.01],
    "do_normalize": [True, False, None],
    "image_mean": [0.3, [0.1, 0.2, 0.3]],
    "image_std": [2, [0.4, 0.2, 0.3]],
    "do_convert_rgb": [True, False],
    "do_pad": [False, None],
    "pad_size": [500],
    "data_format": ["channels_first", "channels_last"],
    "input_data_format": ["channels_first", "channels_last", None],
}


def our_pixels(folder):
    forward = MethodSpec("forward", (TensorSpec("x", "float32", None),), ())
    processor = ImageProcessor(TaskConfig(folder, TaskSettings()), forward)
    return [processor({"image": [content]}, {}).runs[0]["x"][0] for content in PICTURES]


def their_pixels(folder):
    processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    return [processor(Image.open(io.BytesIO(content)))["pixel_values"][0] for content in PICTURES]


@pytest.mark.parametrize("name", PROCESSORS)
def test_any_image_settings_give_transformers_pixels(tmp_path, name):
    chance, compared = random.Random(name), 0
    for _ in range(120):
        given = {key: chance.choice(values) for key, values in CHOICES.items() if chance.random() < 0.5}
        given["image_processor_type"] = f"{name}ImageProcessor"
        (tmp_path / "preprocessor_config.json").write_text(json.dumps(given))
        try:
            expected = their_pixels(tmp_path)
        except (ValueError, TypeError, AttributeError):
            with pytest.raises((LoadError, ValueError, TypeError)):
                our_pixels(tmp_path)
            continue
        if expected[0].shape != expected[1].shape:
            with pytest.raises(LoadError, match="one size"):
                our_pixels(tmp_path)
            continue
        np.testing.assert_allclose(our_pixels(tmp_path), expected, rtol=1e-6, atol=1e-6, err_msg=str(given))
        compared += 1
    assert compared > 25


def test_a_processors_own_config_comes_first(tmp_path):
    config = {"image_processor_type": "ViTImageProcessor", "size": 20}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(config))
    (tmp_path / "processor_config.json").write_text(json.dumps({"image_processor": config | {"image_mean": 0.1}}))
    np.testing.assert_array_equal(our_pixels(tmp_path), their_pixels(tmp_path))


TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }} <|endoftext|>{% endfor %}"
TEXTS = ["A cat sat.", "Stocks fell, and it rained. " * 4]


def qwen(folder, kind, **config):
    torch.manual_seed(0)
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = transformers.Qwen2Tokenizer({letter: at for at, letter in enumerate(letters)}, [])
    tokenizer.save_pretrained(folder / "source")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    config |= {"vocab_size": 260, "num_hidden_layers": 1, "head_dim": 8, "max_position_embeddings": 80}
    config |= {"pad_token_id": tokenizer.pad_token_id, "initializer_range": 0.5}
    kind(transformers.Qwen3Config(**sizes, **config)).save_pretrained(folder / "source")
    export(folder / "source", folder)
    shutil.copy(folder / "source/model.safetensors", folder)
    return folder


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    return qwen(tmp_path_factory.mktemp("qwen"), transformers.Qwen3Model)


def changed(source, folder, files):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    for name, content in files.items():
        (path := folder / name).parent.mkdir(exist_ok=True)
        content = json.loads(path.read_text()) | content if isinstance(content, dict) and path.exists() else content
        path.write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def answer(folder, inputs):
    with load(folder) as program:
        return next(iter(program.predictor().run(inputs).values()))


MODULES = [
    {"name": str(at), "path": path, "type": f"sentence_transformers.models.{kind}"}
    for at, (path, kind) in enumerate([("", "Transformer"), ("1_Pooling", "Pooling"), ("2_Normalize", "Normalize")])
]
POOLED = {"modules.json": MODULES, "1_Pooling/config.json": {"embedding_dimension": 16, "pooling_mode": "lasttoken"}}
PROMPTED = {"config_sentence_transformers.json": {"prompts": {"query": "Ask: "}, "default_prompt_name": "query"}}
SAME = {
    "no template": {},
    "a template": {"chat_template.jinja": TEMPLATE},
    "a template in the config": {"tokenizer_config.json": {"chat_template": TEMPLATE}},
    "a template that the library leaves out": POOLED | PROMPTED | {"chat_template.jinja": TEMPLATE},
    "configs that the library leaves out": PROMPTED | {"sentence_bert_config.json": {"max_seq_length": 9}},
    "xlnet's config": POOLED | {"sentence_xlnet_config.json": {"max_seq_length": 9}},
    "an end token": POOLED | {"tokenizer_config.json": {"add_eos_token": True}},
    "a causal model": {"config.json": {"architectures": ["Qwen3ForCausalLM"]}, "model.toml": 'task = "embeddings"'},
}


@pytest.mark.parametrize("case", SAME)
def test_embeddings_are_the_librarys(exported, tmp_path, case):
    folder = changed(exported, tmp_path, SAME[case])
    expected = SentenceTransformer(str(folder)).encode(TEXTS, batch_size=1)
    np.testing.assert_allclose(answer(folder, {"text": TEXTS}), expected, atol=1e-4)


def test_a_graph_that_lacks_a_module_is_refused(exported, tmp_path):
    files = POOLED | {"2_Normalize/config.json": {"module_input_name": "token_embeddings"}}
    with pytest.raises(InvalidInputError, match="lacks the module Normalize"):
        answer(changed(exported, tmp_path, files), {"text": TEXTS})


def test_a_rerankers_template_outlasts_its_export(tmp_path):
    folder = qwen(tmp_path / "plain", transformers.Qwen3ForSequenceClassification, num_labels=1)
    inputs, pairs = {"query": ["cat"], "text": TEXTS}, [("cat", text) for text in TEXTS]
    expected = CrossEncoder(str(folder)).predict(pairs, batch_size=1)
    np.testing.assert_allclose(answer(folder, inputs), expected, atol=1e-4)
    (folder / "source/chat_template.jinja").write_text(TEMPLATE)
    templated = CrossEncoder(str(folder / "source")).predict(pairs, batch_size=1)
    assert not np.allclose(templated, expected, atol=1e-3)
    np.testing.assert_allclose(answer(folder / "source", inputs), templated, atol=1e-4)


def test_an_export_makes_up_no_vocabulary(tmp_path):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    transformers.BertModel(transformers.BertConfig(vocab_size=len(tasks.WORDS), **sizes)).save_pretrained(tmp_path)
    with pytest.raises(InvalidInputError, match=r"no tokenizer\.json"):
        answer(tmp_path, {"text": TEXTS})
