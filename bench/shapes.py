"""The shapes of the models that random_model.py writes."""

from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Shape:
    vocabulary: int
    hidden: int
    intermediate: int
    layers: int
    heads: int
    key_heads: int
    prompt_words: int = 96
    # The standard deviation of the output layer's weights.
    head_deviation: float = 0.02
    # With this, its replies are as long as those of real runs, times this factor.
    length_scale: float = 0
    # What its config has in place of Qwen2's, and besides.
    family: dict[str, Any] = field(default_factory=dict)


# The config class has the published sizes of heads as its defaults: 256 in attention, and 128 in the states.
QWEN3_5 = {"model_type": "qwen3_5_text", "linear_num_value_heads": 16}
GRANITE_MOE = {"model_type": "granitemoe", "num_local_experts": 32, "num_experts_per_tok": 8}
SMALL_HYBRID = {
    "model_type": "qwen3_5_moe_text",
    "full_attention_interval": 2,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
}
SMALL_WINDOWED = {"model_type": "gemma3_text", "sliding_window": 20, "sliding_window_pattern": 2}

SHAPES = {
    # LoRA leaves the output layer as it is, so that must be able to prefer some words strongly.
    "tiny": Shape(32, 64, 128, 2, 2, 1, prompt_words=8, head_deviation=0.1),
    "small": Shape(2048, 128, 256, 2, 4, 2, prompt_words=24),
    "SmolLM2-135M": Shape(49152, 576, 1536, 30, 9, 3),
    "SmolLM2-1.7B": Shape(49152, 2048, 8192, 24, 32, 32),
    "Qwen2.5-0.5B": Shape(151936, 896, 4864, 24, 14, 2),
    "Qwen2.5-1.5B": Shape(151936, 1536, 8960, 28, 12, 2),
    "Qwen2.5-3B": Shape(151936, 2048, 11008, 36, 16, 2),
    "small-hybrid": Shape(2048, 128, 256, 2, 2, 1, prompt_words=24, family=SMALL_HYBRID),
    "small-windowed": Shape(2048, 128, 256, 2, 2, 1, prompt_words=24, family=SMALL_WINDOWED),
    "Qwen3.5-0.8B": Shape(248320, 1024, 3584, 24, 8, 2, family=QWEN3_5),
    "Granite-1B-A400M": Shape(49155, 1024, 512, 24, 16, 8, family=GRANITE_MOE),
}
SHAPES |= {
    "tiny-long-tailed": replace(SHAPES["tiny"], length_scale=1),
    "small-long-tailed": replace(SHAPES["small"], length_scale=0.04),
    "Qwen2.5-0.5B-long-tailed": replace(SHAPES["Qwen2.5-0.5B"], length_scale=1),
}
