"""Models with random weights and a made-up vocabulary, for measuring without a download.

usage: random_model.py SHAPE FOLDER
"""

import json
import sys
from pathlib import Path
from random import Random

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen2Config

END = "<|endoftext|>"
PROMPT_WORDS = 96
SIZES = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
SHAPES = {
    "small": (64, 256, 512, 2, 4, 2),
    "SmolLM2-135M": (49152, 576, 1536, 30, 9, 3),
    "Qwen2.5-0.5B": (151936, 896, 4864, 24, 14, 2),
    "Qwen2.5-1.5B": (151936, 1536, 8960, 28, 12, 2),
    "Qwen2.5-3B": (151936, 2048, 11008, 36, 16, 2),
}


def write_model(shape: str, folder: Path) -> None:
    """Each word of its language is a number, and one token. `prompts.jsonl` holds tasks in it."""
    sizes = dict(zip(SIZES.split(), SHAPES[shape], strict=True))
    config = Qwen2Config(**sizes, tie_word_embeddings=True, eos_token_id=0, rope_theta=1e6)
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    torch.cuda.empty_cache()

    words = Tokenizer(models.WordLevel({str(i or END): i for i in range(config.vocab_size)}, unk_token=END))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token=END, pad_token=END)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    write_prompts(shape, folder / "prompts.jsonl", 512)


def write_prompts(shape: str, path: Path, count: int) -> None:
    random, vocabulary = Random(0), SHAPES[shape][0]
    prompts = (
        " ".join(str(random.randrange(1, vocabulary)) for _ in range(PROMPT_WORDS)) for _ in range(count)
    )
    path.write_text("".join(json.dumps({"question": prompt, "answer": "0"}) + "\n" for prompt in prompts))


if __name__ == "__main__":
    write_model(sys.argv[1], Path(sys.argv[2]))
