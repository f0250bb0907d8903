"""Time supervised steps beside TRL's SFTTrainer on the same batches, and compare their losses."""

import argparse
import json
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from measure import HERE, KEEP_FREED_MEMORY, Measured, common_options, measure, read_lines, table
from workloads import GSM8K_ON_THE_HUB

LEARNING_RATE = 2e-5


@dataclass(frozen=True)
class Workload:
    name: str
    # Each is one of GSM8K's questions with its worked solution.
    turns: int
    rows_a_step: int
    steps: int
    # TRL is timed at each, and its best counts.
    micro_batches: tuple[int, ...]


WORKLOADS = [
    Workload("worked solutions", turns=1, rows_a_step=16, steps=12, micro_batches=(1, 2, 4)),
    Workload("eight turns", turns=8, rows_a_step=2, steps=6, micro_batches=(1,)),
]


def solutions(gsm8k: str) -> list[dict[str, Any]]:
    if gsm8k != GSM8K_ON_THE_HUB:
        return read_lines(Path(gsm8k))
    from datasets import load_dataset

    name, subset, split = gsm8k.split(":")
    return list(load_dataset(name, subset, split=split))


def write_rows(workload: Workload, problems: list[dict[str, Any]], path: Path) -> None:
    messages = [
        {"role": role, "content": problem[column]}
        for problem in problems[: workload.turns * workload.rows_a_step * workload.steps]
        for role, column in [("user", "question"), ("assistant", "answer")]
    ]
    length = 2 * workload.turns
    chats = [messages[start : start + length] for start in range(0, len(messages), length)]
    rows = [
        {"prompt": chat[:1], "completion": chat[1:]} if workload.turns == 1 else {"messages": chat}
        for chat in chats
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def run_cohort(workload: Workload, options: argparse.Namespace, rows: Path, steps: int) -> Measured:
    run = rows.with_name("run")
    settings = {
        "algorithm": "sft",
        "model": options.model,
        "data.train": rows,
        "data.shuffle": "false",
        "sft.loss_on": "completions" if workload.turns == 1 else "replies",
        "rollout.prompts": workload.rows_a_step,
        "optimizer.lr": LEARNING_RATE,
        "steps": steps,
        "device": "cpu",
        "save.every": 0,
        "output": run,
    }
    command = [str(options.cohort), "train", *(f"{key}={value}" for key, value in settings.items())]
    return measure(command, run / "metrics.jsonl", {})


def run_trl(
    workload: Workload, model: str, rows: Path, steps: int, micro_batch: int, precision: str
) -> Measured:
    metrics = rows.with_name("trl.jsonl")
    job = {
        "model": model,
        "rows": str(rows),
        "metrics": str(metrics),
        "precision": precision,
        "options": {
            "per_device_train_batch_size": micro_batch,
            "gradient_accumulation_steps": workload.rows_a_step // micro_batch,
            "assistant_only_loss": workload.turns > 1,
            "learning_rate": LEARNING_RATE,
            "max_steps": steps,
        },
    }
    return measure(
        [sys.executable, str(HERE / "trl_supervised.py"), json.dumps(job)], metrics, KEEP_FREED_MEMORY
    )


def times_faster(ours: Measured, theirs: Measured) -> float:
    """Over the steps that both took, since batches differ in length."""
    return theirs.warm().mean("seconds") / replace(ours, steps=ours.steps[: len(theirs.steps)]).warm().mean(
        "seconds"
    )


def compare(workload: Workload, options: argparse.Namespace, rows: Path) -> None:
    steps = options.steps or workload.steps
    ours = run_cohort(workload, options, rows, steps)
    quickest = {
        size: run_trl(workload, options.model, rows, min(steps, 4), size, "bf16")
        for size in workload.micro_batches
    }
    best = min(quickest, key=lambda size: quickest[size].warm().mean("seconds"))
    mixed = run_trl(workload, options.model, rows, steps, best, "mixed")
    row = table("Workload | Seconds a step | TRL's, mixed | Times faster | Times faster than TRL in bf16")
    seconds = (f"{run.warm().mean('seconds'):.1f}" for run in (ours, mixed))
    row(workload.name, *seconds, *(f"{times_faster(ours, run):.1f}" for run in (mixed, quickest[best])))
    if workload.turns > 1:
        return

    # TRL rounds its weights to the nearest in bf16, which delays small updates. So f32 has the true curve.
    exact = run_trl(workload, options.model, rows, steps, best, "f32")
    row = table(f"Loss at step | {' | '.join(str(step + 1) for step in range(steps))}")
    for name, run in [("Cohort, bf16", ours), ("TRL, f32", exact), ("TRL, mixed", mixed)]:
        row(name, *(f"{step['loss']:.3f}" for step in run.steps))


def main() -> None:
    options = common_options(__doc__).parse_args()
    problems = solutions(options.gsm8k)
    for workload in WORKLOADS:
        with TemporaryDirectory() as folder:
            rows = Path(folder, "rows.jsonl")
            write_rows(workload, problems, rows)
            compare(workload, options, rows)


if __name__ == "__main__":
    main()
