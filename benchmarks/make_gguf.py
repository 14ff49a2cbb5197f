"""Writes a BERT folder's float32 weights as llama.cpp reads them: `make_gguf.py FOLDER FILE`."""

import json
import sys
from pathlib import Path

import gguf
from safetensors.numpy import load_file

folder, target = map(Path, sys.argv[1:])
config, words = json.loads((folder / "config.json").read_text()), (folder / "vocab.txt").read_text().split("\n")[:-1]
writer = gguf.GGUFWriter(target, "bert")
writer.add_context_length(config["max_position_embeddings"])
writer.add_embedding_length(config["hidden_size"])
writer.add_feed_forward_length(config["intermediate_size"])
writer.add_head_count(config["num_attention_heads"])
writer.add_block_count(config["num_hidden_layers"])
writer.add_layer_norm_eps(config["layer_norm_eps"])
writer.add_causal_attention(False)
writer.add_tokenizer_model("bert")
writer.add_token_type_count(config["type_vocab_size"])
# It marks where a word begins, and not where it goes on.
writer.add_token_list([one if one[0] + one[-1] == "[]" else one[2:] if one[:2] == "##" else f"▁{one}" for one in words])
names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config["num_hidden_layers"])
for name, weights in load_file(folder / "model.safetensors").items():
    if not name.startswith("pooler") and (new := names.get_name(name, (".weight", ".bias"))):
        writer.add_tensor(new, weights)
writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
writer.close()
