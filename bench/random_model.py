"""Models with random weights and a made-up vocabulary, for measuring without a download.

usage: random_model.py SHAPE FOLDER

For Qwen2 it does without transformers, which takes longer to import than a large model takes to write.
"""

import json
import math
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
# Each kind of reply by its share, with its mean length. Together they are near a log-normal distribution
# whose median is 200 tokens, and in which one reply in fifty has 4,000 or more.
KINDS_OF_REPLY = {0.62: 170, 0.32: 750, 0.06: 3400}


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


def give_lengths(tensors: dict[str, torch.Tensor], shape: Shape) -> None:
    """Makes each word depend only on the kind of the one before, whose number tells that.

    The prompts' words are of kind 0. A reply's first word picks its kind, and with that its chance to end.
    """
    kinds = torch.arange(shape.vocabulary) % (1 + len(KINDS_OF_REPLY))
    logits = torch.full((shape.vocabulary, shape.hidden), -40.0)
    for kind, (share, mean_length) in enumerate(KINDS_OF_REPLY.items(), start=1):
        words = kinds == kind
        logits[words, 0] = math.log(share)
        logits[words, kind] = 0
        logits[0, kind] = math.log(words.sum() / (mean_length * shape.length_scale))
    for name, tensor in tensors.items():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            tensor.zero_()
    tensors["model.embed_tokens.weight"] = torch.eye(shape.hidden, dtype=torch.bfloat16)[kinds]
    # The last norm gives a single 1 this size.
    tensors["lm_head.weight"] = (logits / math.sqrt(shape.hidden)).bfloat16()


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
        "tie_word_embeddings": not shape.length_scale,
        "eos_token_id": 0,
    } | shape.family


def write_weights_and_config(shape: Shape, folder: Path) -> None:
    torch.manual_seed(0)
    if not shape.family:
        tensors = qwen2_weights(shape)
        if shape.length_scale:
            give_lengths(tensors, shape)
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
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
    stride = 1 + len(KINDS_OF_REPLY) if shape.length_scale else 1
    with (folder / "prompts.jsonl").open("w") as file:
        for _ in range(PROMPTS):
            words = (
                str(random.randrange(stride, shape.vocabulary, stride)) for _ in range(shape.prompt_words)
            )
            print(json.dumps({"question": " ".join(words), "answer": "0"}), file=file)


def write_model(shape: Shape, folder: Path) -> None:
    """`prompts.jsonl` holds tasks in the model's language. It is written last."""
    folder.mkdir(parents=True, exist_ok=True)
    write_weights_and_config(shape, folder)
    write_tokenizer(shape, folder)
    write_prompts(shape, folder)


if __name__ == "__main__":
    write_model(SHAPES[sys.argv[1]], Path(sys.argv[2]))
