"""Tiny text and image models, in folders as transformers and sentence-transformers write them."""

import json
import string

import numpy as np
import onnx
import onnx.parser
from onnx import numpy_helper
from tokenizers import BertWordPieceTokenizer

from support.models import direct

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"the a cat sat rain stocks fell . ,".split()]  # noqa: SIM905
WORDS += [start + letter for start in ("", "##") for letter in string.ascii_lowercase if start + letter != "a"]
SIZE, MAX_TOKENS, LABELS = 8, 24, ["bad", "so-so", "très bon"]
_TOKENS = "int64[N, L] input_ids, int64[N, L] attention_mask, int64[N, L] token_type_ids"
# Each token's vector takes in those of the others in its row, as attention would.
_ENCODER = """
    words = Gather(table, input_ids)  kinds = Gather(table, token_type_ids)  both = Add(words, kinds)
    wide = MatMul(both, up)  active = Tanh(wide)  own = MatMul(active, down)
    last = Constant<value_ints = [2]>()  tokens = Constant<value_ints = [1]>()
    real = Cast<to = 1>(attention_mask)  mask = Unsqueeze(real, last)  seen = Mul(own, {mask})
    context = ReduceSum(seen, tokens)  mixed = Add(own, context)
"""
_HEAD = "first = Constant<value_int = 0>()  cls = Gather<axis = 1>(mixed, first)  logits = MatMul(cls, head)"


def _graph(text, **shapes):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> model {text}')
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        weights = random.normal(0, shape[0] ** -0.5, shape).astype(np.float32)
        model.graph.initializer.append(numpy_helper.from_array(weights, name))
    return model


def text_graph(labels=0, masked=True):
    body, shapes = _ENCODER.format(mask="mask" if masked else "own"), {"up": (SIZE, 512), "down": (512, SIZE)}
    shapes["table"] = (len(WORDS), SIZE)
    if labels:
        return _graph(f"({_TOKENS}) => (float[N, {labels}] logits) {{ {body} {_HEAD} }}", head=(SIZE, labels), **shapes)
    output = f"(float[N, L, {SIZE}] last_hidden_state) {{ {body} last_hidden_state = Identity(mixed) }}"
    return _graph(f"({_TOKENS}) => {output}", **shapes)


def image_graph():
    body = "flat = Flatten(pixel_values)  logits = MatMul(flat, head)"
    return _graph(f"(float[N, 3, 16, 16] pixel_values) => (float[N, 3] logits) {{ {body} }}", head=(768, 3))


def tokenizer():
    return BertWordPieceTokenizer({word: at for at, word in enumerate(WORDS)})


def write(folder, graph, files, place="model.onnx"):
    for name, content in {**files, place: graph}.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if name == place:
            onnx.save(graph, path)
        elif content is not None:
            path.write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def _text_files(architecture, **config):
    (stale := tokenizer()).enable_truncation(5)  # as real files carry
    stale.enable_padding(length=9)
    config |= {"architectures": [architecture], "model_type": "bert", "max_position_embeddings": 512}
    return {
        "config.json": config,
        "tokenizer.json": stale.to_str(),
        "tokenizer_config.json": {"model_max_length": MAX_TOKENS},
    }


def modules(*kinds):
    return [{"type": f"sentence_transformers.models.{kind}", "path": f"{at}_{kind}"} for at, kind in enumerate(kinds)]


def embedder(folder, files=(), masked=True, place="model.onnx"):
    described = {
        "modules.json": modules("Transformer", "Pooling", "Normalize"),
        "1_Pooling/config.json": {"pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True},
    }
    return write(folder, text_graph(masked=masked), _text_files("BertModel") | described | dict(files), place)


def classifier(folder, labels=LABELS, **config):
    files = _text_files("BertForSequenceClassification", id2label=dict(enumerate(labels)), **config)
    return write(folder, text_graph(len(labels)), files)


def tagger(folder):
    files = _text_files("BertForTokenClassification", id2label=dict(enumerate(["O", "B-PET", "I-PET"])))
    body = f"{_ENCODER.format(mask='mask')} logits = MatMul(own, head)"
    shapes = {"up": (SIZE, 512), "down": (512, SIZE), "table": (len(WORDS), SIZE), "head": (SIZE, 3)}
    return write(folder, _graph(f"({_TOKENS}) => (float[N, L, 3] logits) {{ {body} }}", **shapes), files)


def detector(folder):
    """It finds a cat in the lower right quarter of every image."""
    body = """
        mean = ReduceMean<axes = [2, 3], keepdims = 0>(pixel_values)  rows = Constant<value_ints = [-1, 1, 3]>()
        each = Reshape(mean, rows)  none = Constant<value = float[3, 1] {0, 0, 0}>()  zero = MatMul(each, none)
        sure = Constant<value_floats = [5.0, 0.0]>()  logits = Add(zero, sure)
        box = Constant<value_floats = [0.75, 0.75, 0.5, 0.5]>()  pred_boxes = Add(zero, box)
    """
    graph = _graph(
        f"(float[N, 3, H, W] pixel_values) => (float[N, 1, 2] logits, float[N, 1, 4] pred_boxes) {{ {body} }}"
    )
    config = {"architectures": ["DetrForObjectDetection"], "model_type": "detr", "id2label": {0: "cat"}}
    return write(folder, graph, {"config.json": config, "preprocessor_config.json": {"size": 32}})


def image_classifier(folder, **processor):
    config = {"architectures": ["ViTForImageClassification"], "model_type": "vit", "id2label": dict(enumerate(LABELS))}
    return write(folder, image_graph(), {"config.json": config, "preprocessor_config.json": {"size": 16, **processor}})


def run_text(graph, *texts):
    """The graph's output for one text or one pair, by the tokeniser and the engine themselves."""
    (cutting := tokenizer()).enable_truncation(MAX_TOKENS)
    one = cutting.encode(*texts)
    rows = {"input_ids": one.ids, "attention_mask": one.attention_mask, "token_type_ids": one.type_ids}
    return next(iter(direct(graph, {name: np.array([row]) for name, row in rows.items()}).values()))[0]


def embedding(text, masked=True):
    mean = run_text(text_graph(masked=masked), text).mean(0)
    return mean / np.linalg.norm(mean)
