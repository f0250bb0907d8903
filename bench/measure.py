"""Run a trainer on a workload, in a process of its own, and collect its step times and peak memory."""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

from workloads import GSM8K_ON_THE_HUB, MODEL, ROOT, Workload

HERE = Path(__file__).resolve().parent
# TRL computes every row whatever its reward, so its steps take the same time.
TRL_STEPS = 3
# With these glibc keeps freed memory instead of returning it, which saves PyTorch many page faults.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(4 * 10**9), "MALLOC_TRIM_THRESHOLD_": str(8 * 10**9)}


@dataclass(frozen=True)
class Measured:
    steps: list[dict[str, float]]
    peak_gb: float
    seconds_to_last_step: float
    # The rest is Cohort's alone.
    plan: dict[str, int] = field(default_factory=dict)
    model_config: dict[str, Any] = field(default_factory=dict)
    rollouts: list[dict[str, Any]] = field(default_factory=list)

    @property
    def planned_gb(self) -> float:
        return sum(size for part, size in self.plan.items() if part.endswith("_bytes")) / 1e9

    def warm(self) -> "Measured":
        """Without the first step, which also pays for first touching its memory."""
        return replace(self, steps=self.steps[1:] or self.steps)

    def mean(self, metric: str) -> float:
        return fmean(step[metric] for step in self.steps)

    def rollouts_of(self, step: dict[str, float]) -> list[dict[str, Any]]:
        return [row for row in self.rollouts if row["step"] == step["step"]]


def table(header: str) -> Callable[..., None]:
    """Begins a Markdown table, and gives the function that prints a row of cells."""
    print(f"\n| {header} |\n|{'---|' * (header.count('|') + 1)}")
    return lambda *cells: print(f"| {' | '.join(cells)} |", flush=True)


def read_lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def common_options(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--cohort", default=ROOT / "target/release/cohort", help="default: %(default)s")
    parser.add_argument("--model", default=MODEL, help="default: %(default)s")
    parser.add_argument(
        "--gsm8k", default=GSM8K_ON_THE_HUB, help="a JSON Lines file of its training split; default: the hub"
    )
    parser.add_argument("--steps", type=int, help="take this many steps in every run")
    return parser


def measure(command: list[str], metrics: Path, environment: dict[str, str]) -> Measured:
    """Runs a command that writes a JSON line for each step to `metrics`."""
    start = time.time()
    try:
        child = subprocess.Popen(command, stdout=sys.stderr, env=os.environ | environment)
    except FileNotFoundError:
        sys.exit(f"{command[0]} does not exist: run `cargo build --release`, or pass --cohort")
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode:
        sys.exit(f"the trainer failed with exit status {child.returncode}")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Measured(read_lines(metrics), peak_bytes / 1e9, metrics.stat().st_mtime - start)


def training_command(workload: Workload, options: argparse.Namespace, run: Path) -> list[str]:
    settings = {
        "model": options.model,
        "data.train": workload.data(options.gsm8k),
        "data.shuffle": "false",
        "system_prompt": workload.system_prompt or "null",
        "reward": f"{HERE / 'scoring.py'}:{workload.reward}",
        "python": sys.executable,
        "rollout.prompts": workload.prompts,
        "rollout.group_size": workload.group_size,
        "rollout.max_tokens": workload.max_tokens,
        "optimizer.lr": workload.lr,
        "lora.rank": workload.lora_rank or "null",
        "steps": options.steps or workload.steps,
        "device": workload.device,
        "save.every": 0,
        "output": run,
    }
    return [str(options.cohort), "train", *(f"{key}={value}" for key, value in settings.items())]


def measure_cohort(command: list[str], run: Path) -> Measured:
    """Runs a command that trains into the folder `run`."""
    return replace(
        measure(command, run / "metrics.jsonl", {}),
        plan=json.loads((run / "plan.json").read_text()),
        model_config=json.loads((run / "model/config.json").read_text()),
        rollouts=read_lines(run / "rollouts.jsonl"),
    )


def run_cohort(
    workload: Workload, options: argparse.Namespace, *more: str, launcher: Sequence[str] = ()
) -> Measured:
    with TemporaryDirectory() as folder:
        run = Path(folder, "run")
        return measure_cohort([*launcher, *training_command(workload, options, run), *more], run)


def run_trl(workload: Workload, options: argparse.Namespace) -> Measured:
    with TemporaryDirectory() as folder:
        metrics, steps = Path(folder, "metrics.jsonl"), options.steps or TRL_STEPS
        arguments = [workload.name, options.model, workload.data(options.gsm8k), str(steps), str(metrics)]
        return measure([sys.executable, str(HERE / "trl_side.py"), *arguments], metrics, KEEP_FREED_MEMORY)
