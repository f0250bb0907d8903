"""Shows a model a few sums in a box, and then rewards it for boxing the right one."""

import random
from typing import Any

from datasets import Dataset

from cohort.trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer


def task(a: int, b: int) -> dict[str, Any]:
    return {
        "prompt": [{"role": "user", "content": f"What is {a} + {b}?"}],
        "completion": [{"role": "assistant", "content": f"\\boxed{{{a + b}}}"}],
        "total": a + b,
    }


def boxes_total(completions: list[Any], total: list[int], **kwargs: Any) -> list[float]:
    replies = [completion[0]["content"] for completion in completions]
    return [float(reply == f"\\boxed{{{right}}}") for reply, right in zip(replies, total, strict=True)]


draw = random.Random(0)
dataset = Dataset.from_list([task(draw.randint(1, 30), draw.randint(1, 30)) for _ in range(232)])

supervised = SFTTrainer(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    args=SFTConfig("runs/boxes-sft", learning_rate=1e-4, num_train_epochs=1, logging_steps=1, bf16=False),
    train_dataset=dataset.select(range(32)),
)
supervised.train()
supervised.save_model()

trainer = GRPOTrainer(
    model="runs/boxes-sft",
    reward_funcs=boxes_total,
    args=GRPOConfig(
        output_dir="runs/boxes-grpo",
        learning_rate=1e-5,
        per_device_train_batch_size=16,
        gradient_accumulation_steps=2,
        max_completion_length=10,
        max_steps=12,
        logging_steps=1,
        bf16=False,
    ),
    train_dataset=dataset.select(range(32, 232)),
)
trainer.train()
