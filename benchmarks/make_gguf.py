"""Writes a BERT or a Llama folder's weights in float32, as llama.cpp reads them: `make_gguf.py FOLDER FILE`."""

import json
import sys
from pathlib import Path

import gguf
from safetensors.torch import load_file


def describe_bert(writer, folder: Path, config: dict) -> None:
    words = (folder / "vocab.txt").read_text().split("\n")[:-1]
    writer.add_layer_norm_eps(config["layer_norm_eps"])
    writer.add_causal_attention(False)
    writer.add_tokenizer_model("bert")
    writer.add_token_type_count(config["type_vocab_size"])
    # It marks where a word begins, and not where it goes on.
    writer.add_token_list(
        [one if one[0] + one[-1] == "[]" else one[2:] if one[:2] == "##" else f"▁{one}" for one in words]
    )


def describe_llama(writer, folder: Path, config: dict) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary, special = tokenizer["model"]["vocab"], {one["id"] for one in tokenizer["added_tokens"]}
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_types(
        [gguf.TokenType.CONTROL if at in special else gguf.TokenType.NORMAL for at in range(len(vocabulary))]
    )
    writer.add_token_merges([one if isinstance(one, str) else " ".join(one) for one in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(json.loads((folder / "tokenizer_config.json").read_text())["chat_template"])


folder, target = map(Path, sys.argv[1:])
config = json.loads((folder / "config.json").read_text())
writer = gguf.GGUFWriter(target, kind := config["model_type"])
writer.add_context_length(config["max_position_embeddings"])
writer.add_embedding_length(config["hidden_size"])
writer.add_feed_forward_length(config["intermediate_size"])
writer.add_head_count(config["num_attention_heads"])
writer.add_block_count(config["num_hidden_layers"])
{"bert": describe_bert, "llama": describe_llama}[kind](writer, folder, config)
names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[kind.upper()], config["num_hidden_layers"])
for name, weights in load_file(folder / "model.safetensors").items():
    if name.endswith(("q_proj.weight", "k_proj.weight")):  # it rotates neighbours, where transformers rotates halves
        size = config["hidden_size"] // config["num_attention_heads"]
        weights = weights.reshape(-1, 2, size // 2, weights.shape[1]).transpose(1, 2).reshape(weights.shape)
    if not name.startswith("pooler") and (new := names.get_name(name, (".weight", ".bias"))):
        writer.add_tensor(new, weights.float().numpy())
writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
writer.close()
