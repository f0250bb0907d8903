"""Write a model of random_model.py for llama.cpp, without a vocabulary.

usage: to_gguf.py FOLDER FILE F16|BF16|Q4_0
"""

import json
import sys
from pathlib import Path

import gguf
from safetensors.torch import load_file


def main(folder: str, path: str, precision: str) -> None:
    config = json.loads(Path(folder, "config.json").read_text())
    writer = gguf.GGUFWriter(path, "qwen2")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN2, config["num_hidden_layers"])
    for name, tensor in load_file(Path(folder, "model.safetensors")).items():
        kind = gguf.GGMLQuantizationType[precision if tensor.dim() == 2 else "F32"]
        values = gguf.quantize(tensor.float().numpy(), kind)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
