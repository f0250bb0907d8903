"""The same computations by transformers, in f32, one row at a time."""

from pathlib import Path
from typing import Any

import torch
from driver import Line
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText


def loader(config: Any) -> Any:
    """As in TRL, a model keeps its vision tower."""
    return AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM


def load(model: Path | str) -> Any:
    loaded, report = loader(AutoConfig.from_pretrained(model)).from_pretrained(
        model, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    # PyTorch would give the pad token's embedding no gradient. In SmolLM2 that token ends each turn.
    loaded.get_input_embeddings().padding_idx = None
    return loaded


def score(model: Any, row: Line, temperature: float = 1.0) -> tuple[torch.Tensor, torch.Tensor]:
    """For each completion token, its log-probability and the entropy of the distribution it came from."""
    prompt, completion = row["prompt_ids"], row["completion_ids"]
    logits = model(torch.tensor([prompt + completion[:-1]]), logits_to_keep=len(completion)).logits[0]
    distribution = torch.distributions.Categorical(logits=logits / temperature)
    return distribution.log_prob(torch.tensor(completion)), distribution.entropy()  # type: ignore[no-untyped-call]


def largest_gap(model: Any, rows: list[Line], temperature: float = 1.0) -> float:
    """How far the `logprobs` of `rows` are from the model's."""
    with torch.no_grad():
        gaps = [torch.tensor(row["logprobs"]) - score(model, row, temperature)[0] for row in rows]
    return torch.cat(gaps).abs().max().item()
