"""Teaches a model to hand a product to a tool, and to report the result."""

import random
from typing import Any

from datasets import Dataset

from cohort.trl import GRPOConfig, GRPOTrainer


def multiply(a: int, b: int) -> int:
    """Multiplies two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a * b


def reports_product(completions: list[Any], product: list[int], **kwargs: Any) -> list[float]:
    last_messages = [conversation[-1] for conversation in completions]
    return [
        float(message["role"] == "assistant" and str(right) in message["content"])
        for message, right in zip(last_messages, product, strict=True)
    ]


def used_tool(completions: list[Any], **kwargs: Any) -> list[float]:
    return [0.2 * any(message["role"] == "tool" for message in conversation) for conversation in completions]


draw = random.Random(0)
pairs = [(draw.randint(100, 999), draw.randint(10, 99)) for _ in range(200)]
rows = [{"prompt": [{"role": "user", "content": f"What is {a} * {b}?"}], "product": a * b} for a, b in pairs]

trainer = GRPOTrainer(
    model="Qwen/Qwen2.5-0.5B-Instruct",
    tools=[multiply],
    reward_funcs=[reports_product, used_tool],
    args=GRPOConfig(
        output_dir="runs/tool-user",
        learning_rate=1e-5,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        max_completion_length=96,
        max_steps=12,
        logging_steps=1,
        bf16=False,
    ),
    train_dataset=Dataset.from_list(rows),
)
trainer.train()
