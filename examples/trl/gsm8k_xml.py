"""Teaches a model to solve GSM8K's problems inside XML tags, with a reward for each part."""

import re
from typing import Any

from datasets import load_dataset
from transformers import AutoModelForCausalLM, AutoTokenizer

from cohort.trl import GRPOConfig, GRPOTrainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TAGS = ("<reasoning>", "</reasoning>", "<answer>", "</answer>")
OPENING = [
    {"role": "system", "content": "Reply with <reasoning>...</reasoning> and then <answer>...</answer>."},
    {"role": "user", "content": "Ann has 2 pens and buys 3. How many has she?"},
    {"role": "assistant", "content": "<reasoning>2 + 3 = 5</reasoning>\n<answer>5</answer>"},
]


def as_task(row: dict[str, str]) -> dict[str, Any]:
    prompt = [*OPENING, {"role": "user", "content": row["question"]}]
    return {"prompt": prompt, "answer": row["answer"].rpartition("####")[2].strip()}


def texts(completions: list[Any]) -> list[str]:
    return [completion[0]["content"] for completion in completions]


def given_answer(text: str) -> str:
    found = re.search(r"<answer>(.*?)</answer>", text, re.DOTALL)
    return found[1].strip() if found else ""


def is_correct(completions: list[Any], answer: list[str], **kwargs: Any) -> list[float]:
    return [2.0 * (given_answer(text) == gold) for text, gold in zip(texts(completions), answer, strict=True)]


def is_number(completions: list[Any], **kwargs: Any) -> list[float]:
    return [0.5 * given_answer(text).isdigit() for text in texts(completions)]


def has_format(completions: list[Any], **kwargs: Any) -> list[float]:
    pattern = re.compile(r"<reasoning>.*</reasoning>\s*<answer>.*</answer>\s*", re.DOTALL)
    return [0.5 * bool(pattern.fullmatch(text)) for text in texts(completions)]


def counts_tags(completions: list[Any], **kwargs: Any) -> list[float]:
    return [sum(0.125 for tag in TAGS if text.count(tag) == 1) for text in texts(completions)]


model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
tokenizer = AutoTokenizer.from_pretrained(MODEL)
tokenizer.pad_token = tokenizer.eos_token

trainer = GRPOTrainer(
    model=model,
    processing_class=tokenizer,
    reward_funcs=[counts_tags, has_format, is_number, is_correct],
    args=GRPOConfig(
        output_dir="runs/gsm8k-xml",
        learning_rate=2e-5,
        adam_beta1=0.9,
        adam_beta2=0.99,
        weight_decay=0.1,
        warmup_steps=0.1,
        lr_scheduler_type="cosine",
        max_grad_norm=0.1,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=4,
        num_generations=8,
        max_completion_length=48,
        max_steps=16,
        save_steps=100,
        logging_steps=1,
        log_on_each_node=False,
        report_to="none",
        bf16=False,
    ),
    train_dataset=load_dataset("openai/gsm8k", "main")["train"].map(as_task),
)
trainer.train()
