"""Models with random weights and a made-up vocabulary, for measuring without a download.

usage: random_model.py SHAPE FOLDER

For Qwen2 it does without transformers, which takes longer to import than a large model takes to write.
"""

import json
import sys
from pathlib import Path
from random import Random
from typing import Any

import torch
from safetensors.torch import save_file
from shapes import SHAPES, Shape
from tokenizers import Tokenizer, models, pre_tokenizers

END = "<|endoftext|>"
PROMPTS = 512


def device_for(shape: Shape) -> str:
    return "cuda" if shape.hidden > 512 and torch.cuda.is_available() else "cpu"


def qwen2_weights(shape: Shape) -> dict[str, torch.Tensor]:
    """As transformers initialises them."""
    device = device_for(shape)

    def random(rows: int, cols: int, deviation: float = 0.02) -> torch.Tensor:
        return (deviation * torch.randn(rows, cols, device=device)).bfloat16().cpu()

    hidden = shape.hidden
    key_width = hidden // shape.heads * shape.key_heads
    tensors = {
        "embed_tokens.weight": random(shape.vocabulary, hidden, shape.head_deviation),
        "norm.weight": torch.ones(hidden),
    }
    for index in range(shape.layers):
        layer = {
            "input_layernorm.weight": torch.ones(hidden),
            "post_attention_layernorm.weight": torch.ones(hidden),
            "self_attn.o_proj.weight": random(hidden, hidden),
            "mlp.gate_proj.weight": random(shape.intermediate, hidden),
            "mlp.up_proj.weight": random(shape.intermediate, hidden),
            "mlp.down_proj.weight": random(hidden, shape.intermediate),
        }
        for name, width in {"q": hidden, "k": key_width, "v": key_width}.items():
            layer[f"self_attn.{name}_proj.weight"] = random(width, hidden)
            layer[f"self_attn.{name}_proj.bias"] = torch.zeros(width)
        tensors |= {f"layers.{index}.{name}": tensor for name, tensor in layer.items()}
    return {f"model.{name}": tensor.bfloat16() for name, tensor in tensors.items()}


def config_of(shape: Shape) -> dict[str, Any]:
    return {
        "model_type": "qwen2",
        "dtype": "bfloat16",
        "vocab_size": shape.vocabulary,
        "hidden_size": shape.hidden,
        "intermediate_size": shape.intermediate,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.key_heads,
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
        "eos_token_id": 0,
    } | shape.family


def write_weights_and_config(shape: Shape, folder: Path) -> None:
    torch.manual_seed(0)
    if not shape.family:
        save_file(qwen2_weights(shape), folder / "model.safetensors", {"format": "pt"})
        (folder / "config.json").write_text(
            json.dumps(config_of(shape) | {"architectures": ["Qwen2ForCausalLM"]})
        )
        return
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device(device_for(shape)):
        AutoModelForCausalLM.from_config(AutoConfig.for_model(**config_of(shape))).save_pretrained(folder)


def write_tokenizer(shape: Shape, folder: Path) -> None:
    """Each word of its language is a number, and one token."""
    words = Tokenizer(models.WordLevel({str(i or END): i for i in range(shape.vocabulary)}, unk_token=END))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.add_special_tokens([END])
    words.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": END, "pad_token": END}))
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    (folder / "chat_template.jinja").write_text(template)


def write_prompts(shape: Shape, folder: Path) -> None:
    random = Random(0)
    with (folder / "prompts.jsonl").open("w") as file:
        for _ in range(PROMPTS):
            words = (str(random.randrange(1, shape.vocabulary)) for _ in range(shape.prompt_words))
            print(json.dumps({"question": " ".join(words), "answer": "0"}), file=file)


def write_model(shape: Shape, folder: Path) -> None:
    """`prompts.jsonl` holds tasks in the model's language. It is written last."""
    folder.mkdir(parents=True, exist_ok=True)
    write_weights_and_config(shape, folder)
    write_tokenizer(shape, folder)
    write_prompts(shape, folder)


if __name__ == "__main__":
    write_model(SHAPES[sys.argv[1]], Path(sys.argv[2]))
