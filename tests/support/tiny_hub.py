"""Small models with random weights, saved by their own libraries. Each function fills a folder."""

import io
import json
import string

import sentencepiece
import timm
import tokenizers
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer, SparseEncoder
from sentence_transformers.sentence_transformer import modules

from support.samples import TEXTS
from support.tasks import WORDS

SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
LETTERS = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
PROMPTS = {"query": "the rain ", "passage": "a cat "}
TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}>{{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}Answer:{% endif %}{{ eos_token }}"
)


def bert(folder, kind, labels=("a", "b"), **config):
    config |= SIZES | {"vocab_size": len(WORDS), "max_position_embeddings": 320, "initializer_range": 0.5}
    named = {"id2label": dict(enumerate(labels)), "label2id": {label: at for at, label in enumerate(labels)}}
    kind(transformers.BertConfig(**config, **named)).save_pretrained(folder)
    vocabulary = {word: at for at, word in enumerate(WORDS)}
    transformers.BertTokenizer(vocabulary, model_max_length=320).save_pretrained(folder)
    return str(folder)


def qwen(folder, kind):
    vocabulary = {letter: at for at, letter in enumerate([*LETTERS, "yes", "no"])}
    tokenizer = transformers.Qwen2Tokenizer(vocabulary, [], chat_template=TEMPLATE, model_max_length=120)
    tokenizer.save_pretrained(folder)
    config = {"vocab_size": 260, "num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 120}
    kind(transformers.Qwen3Config(**SIZES, **config, initializer_range=0.5)).save_pretrained(folder)
    return str(folder)


def generator(folder):
    qwen(folder, transformers.Qwen3ForCausalLM)


def entities(folder):
    bert(folder, transformers.BertForTokenClassification, ["O", "B-PER", "I-PER", "I-LOC", "DATE"])


def answers(folder):
    bert(folder, transformers.BertForQuestionAnswering)


def zero_shot(folder):
    bert(folder, transformers.BertForSequenceClassification, ["ENTAILMENT", "neutral", "contradiction"])


def chain(folder):
    encoder = modules.Transformer(bert(folder, transformers.BertModel, output_hidden_states=True))
    steps = [
        modules.WeightedLayerPooling(16, num_hidden_layers=1, layer_start=0),
        modules.Pooling(16, ("weightedmean", "max"), include_prompt=False),
        modules.Dense(32, 12),
        modules.LayerNorm(12),
        modules.Normalize(),
    ]
    SentenceTransformer(modules=[encoder, *steps], prompts=PROMPTS).save(str(folder), create_model_card=False)


def static(folder):
    tokenizer = transformers.BertTokenizer({word: at for at, word in enumerate(WORDS)}).backend_tokenizer
    model = SentenceTransformer(modules=[modules.StaticEmbedding(tokenizer, embedding_dim=8)], prompts=PROMPTS)
    model.save(str(folder), create_model_card=False)


def sparse(folder):
    SparseEncoder(bert(folder, transformers.BertForMaskedLM), prompts=PROMPTS).save(
        str(folder), create_model_card=False
    )


def chat_embedder(folder):
    SentenceTransformer(qwen(folder, transformers.Qwen3Model), prompts=PROMPTS).save(
        str(folder), create_model_card=False
    )


def chat_reranker(folder):
    model = CrossEncoder(qwen(folder, transformers.Qwen3ForCausalLM))
    model[0].processing_kwargs = {"chat_template": {"add_generation_prompt": True}}
    model.save(str(folder), create_model_card=False)


def _dual(folder, family, tokenizer, **text):
    text |= SIZES | {"vocab_size": len(tokenizer), "max_position_embeddings": 40}
    vision = SIZES | {"image_size": 32, "patch_size": 8}
    config = getattr(transformers, f"{family}Config")(text_config=text, vision_config=vision)
    getattr(transformers, f"{family}Model")(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    square = {"height": 32, "width": 32}
    sizes = {"size": {"shortest_edge": 32}, "crop_size": square} if family == "CLIP" else {"size": square}
    getattr(transformers, f"{family}ImageProcessor")(**sizes).save_pretrained(folder)


def clip(folder):
    words = [*LETTERS, *(f"{letter}</w>" for letter in LETTERS), "<|startoftext|>", "<|endoftext|>"]
    tokenizer = transformers.CLIPTokenizer({word: at for at, word in enumerate(words)}, [], model_max_length=40)
    _dual(folder, "CLIP", tokenizer, eos_token_id=tokenizer.eos_token_id)


def siglip(folder):
    sentences = iter([text.lower() for text in TEXTS[2:5] + TEXTS[7:9]] + [string.ascii_lowercase])
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=sentences,
        model_writer=(model := io.BytesIO()),
        vocab_size=70,
        minloglevel=2,
        hard_vocab_limit=False,
    )
    (folder / "spiece.model").write_bytes(model.getvalue())
    _dual(folder, "Siglip", transformers.SiglipTokenizer(str(folder / "spiece.model"), model_max_length=40))


def timm_classifier(folder):
    model = timm.create_model("test_resnet", num_classes=3)
    timm.models.save_for_hf(model, folder, model_config={"label_names": ["a", "b", "c"]}, safe_serialization=True)


def detector(folder):
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1], out_features=["stage2"])
    sizes = {
        f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in (("layers", 1), ("ffn_dim", 16))
    }
    config = transformers.DetrConfig(
        backbone_config=backbone, d_model=16, num_queries=6, num_labels=3, init_std=0.5, **sizes
    )
    transformers.DetrForObjectDetection(config).save_pretrained(folder)
    transformers.DetrImageProcessor(size={"shortest_edge": 64, "longest_edge": 100}).save_pretrained(folder)


def speech(folder):
    tokens = ["<pad>", "<s>", "</s>", "<unk>", "|", *"ABCDE"]
    (folder / "vocab.json").write_text(json.dumps({token: at for at, token in enumerate(tokens)}))
    tokenizer = transformers.Wav2Vec2CTCTokenizer(folder / "vocab.json")
    transformers.Wav2Vec2Processor(transformers.Wav2Vec2FeatureExtractor(), tokenizer).save_pretrained(folder)
    config = transformers.Wav2Vec2Config(vocab_size=len(tokens), conv_dim=[4] * 7, initializer_range=0.5, **SIZES)
    transformers.Wav2Vec2ForCTC(config).save_pretrained(folder)


def save(name, folder):
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    globals()[name](folder)
