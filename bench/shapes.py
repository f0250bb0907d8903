"""The shapes of the models that random_model.py writes. All have Qwen2's architecture."""

from dataclasses import dataclass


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


SHAPES = {
    # LoRA leaves the output layer as it is, so that must be able to prefer some words strongly.
    "tiny": Shape(32, 64, 128, 2, 2, 1, prompt_words=8, head_deviation=0.1),
    "small": Shape(2048, 128, 256, 2, 4, 2, prompt_words=24),
    "SmolLM2-135M": Shape(49152, 576, 1536, 30, 9, 3),
    "Qwen2.5-0.5B": Shape(151936, 896, 4864, 24, 14, 2),
    "Qwen2.5-1.5B": Shape(151936, 1536, 8960, 28, 12, 2),
    "Qwen2.5-3B": Shape(151936, 2048, 11008, 36, 16, 2),
}
