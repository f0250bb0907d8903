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
    workload: Workload, model: str, rows: Path, steps: int, micro_batch: int, weights: str
) -> Measured:
    metrics = rows.with_name("trl.jsonl")
    job = {
        "model": model,
        "rows": str(rows),
        "metrics": str(metrics),
        "weights": weights,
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


def compare(workload: Workload, options: argparse.Namespace, rows: Path) -> list[str]:
    steps = options.steps or workload.steps
    ours = run_cohort(workload, options, rows, steps)
    # Weights kept in bf16 are TRL's quickest, but lose small updates. Its losses are with f32 weights.
    timed = {
        size: run_trl(workload, options.model, rows, min(steps, 4), size, "bfloat16")
        for size in workload.micro_batches
    }
    best = min(timed, key=lambda size: timed[size].warm().mean("seconds"))
    theirs = run_trl(workload, options.model, rows, steps, best, "float32")
    gap = max(abs(a["loss"] / b["loss"] - 1) for a, b in zip(ours.steps, theirs.steps, strict=True))
    return [
        workload.name,
        f"{ours.warm().mean('seconds'):.1f}",
        f"{theirs.warm().mean('seconds'):.1f}",
        f"{times_faster(ours, theirs):.1f}",
        f"{times_faster(ours, timed[best]):.1f}",
        *(f"{run.steps[0]['loss']:.3f} to {run.steps[-1]['loss']:.3f}" for run in (ours, theirs)),
        f"{gap:.1%}",
    ]


def main() -> None:
    options = common_options(__doc__).parse_args()
    problems = solutions(options.gsm8k)
    row = table(
        "Workload | Seconds a step | TRL's seconds | Times faster | Against TRL's bf16 weights "
        "| Loss | TRL's loss | Largest difference"
    )
    for workload in WORKLOADS:
        with TemporaryDirectory() as folder:
            rows = Path(folder, "rows.jsonl")
            write_rows(workload, problems, rows)
            row(*compare(workload, options, rows))


if __name__ == "__main__":
    main()
