"""A model that always gives the same reply, under a chat template of the check's choice."""

import re
from pathlib import Path

import torch
from driver import TINY_MODELS
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

WIDTH = 16


def write_parrot(folder: Path, reply: str, template: str, end: str) -> Path:
    """The reply is one token. The layer does nothing, so each token alone decides the next."""
    tokenizer = AutoTokenizer.from_pretrained(TINY_MODELS / "llama")
    markers = sorted(set(re.findall(r"<\|\w+\|>", template)) | {end})
    tokenizer.add_special_tokens({"eos_token": end, "extra_special_tokens": markers})
    tokenizer.add_tokens([reply])
    tokenizer.chat_template = template
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=WIDTH,
        intermediate_size=WIDTH,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=16384,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    model = LlamaForCausalLM(config)
    said = tokenizer.convert_tokens_to_ids(reply)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.fill_("norm" in name)
        model.model.embed_tokens.weight[:, 0] = 1
        model.model.embed_tokens.weight[said, :2] = torch.tensor([0, 1])
        model.lm_head.weight[said, 0] = 10
        model.lm_head.weight[tokenizer.eos_token_id, 1] = 10
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
