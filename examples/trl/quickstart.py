"""Teaches a model to answer in about twenty characters."""

from typing import Any

from datasets import Dataset

from cohort.trl import GRPOConfig, GRPOTrainer

things = ["a cat", "the sea", "rain", "a clock", "bread", "the moon", "a bridge", "snow"]
dataset = Dataset.from_list(
    [{"prompt": [{"role": "user", "content": f"Describe {thing}."}]} for thing in things]
)


def reward_length(completions: list[Any], **kwargs: Any) -> list[float]:
    return [-abs(20 - len(completion[0]["content"])) for completion in completions]


trainer = GRPOTrainer(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    reward_funcs=reward_length,
    args=GRPOConfig(
        output_dir="runs/length",
        learning_rate=3e-5,
        per_device_train_batch_size=16,
        max_completion_length=24,
        max_steps=16,
        logging_steps=1,
        bf16=False,
    ),
    train_dataset=dataset,
)
trainer.train()
