"""What is measured of a long run with a real model. This file's text is part of its result's key."""

from dataclasses import dataclass
from typing import Any

from measure import read_lines

from .training import Trainer, Training


@dataclass(frozen=True)
class LongRun:
    # The lines of metrics.jsonl for each test. Each also has `correct`, with a 1 or a 0 for each task.
    tests: list[dict[str, Any]]
    # For each step of RL.
    accuracy: list[float]
    no_signal_share: list[float]
    reply_tokens: list[float]
    # Of all steps, without the tests.
    seconds: float


def train_and_read(trainer: Trainer, training: Training, seed: int) -> LongRun:
    run = trainer.trained(training, seed)
    lines = read_lines(run / "metrics.jsonl")
    samples = read_lines(run / "evaluations.jsonl")
    tests = [line for line in lines if "eval_accuracy" in line]
    for test in tests:
        # An episode that failed has no sample, and counts as wrong.
        right = {sample["task"] for sample in samples if sample["step"] == test["step"] and sample["correct"]}
        test["correct"] = "".join(str(int(task in right)) for task in range(test["eval_count"]))
        assert len(right) == round(test["eval_accuracy"] * test["eval_count"]) == test["correct"].count("1")
    steps = [line for line in lines if "groups" in line]
    return LongRun(
        tests,
        accuracy=[round(step["accuracy"], 4) for step in steps],
        no_signal_share=[round(step["no_signal_share"], 4) for step in steps],
        reply_tokens=[round(step["completion_length"], 1) for step in steps],
        seconds=round(sum(line.get("seconds", 0) for line in lines)),
    )
