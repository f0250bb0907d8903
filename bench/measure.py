"""Run a trainer on a workload, in a process of its own, and collect its step times and peak memory."""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

from workloads import GROUP_SIZE, GSM8K_ON_THE_HUB, MODEL, ROOT, Workload

HERE = Path(__file__).resolve().parent
# TRL computes every row whatever its reward, so its steps take the same time.
TRL_STEPS = 3
# With these glibc keeps freed memory instead of returning it, which saves PyTorch many page faults.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(4 * 10**9), "MALLOC_TRIM_THRESHOLD_": str(8 * 10**9)}


@dataclass(frozen=True)
class Measured:
    steps: list[dict[str, float]]
    peak_gb: float
    plan: dict[str, int] = field(default_factory=dict)

    @property
    def planned_gb(self) -> float:
        return sum(size for part, size in self.plan.items() if part.endswith("_bytes")) / 1e9

    def mean(self, metric: str) -> float:
        return fmean(step[metric] for step in self.steps)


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
    try:
        child = subprocess.Popen(command, stdout=sys.stderr, env=os.environ | environment)
    except FileNotFoundError:
        sys.exit(f"{command[0]} does not exist: run `cargo build --release`, or pass --cohort")
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode:
        sys.exit(f"the trainer failed with exit status {child.returncode}")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Measured([json.loads(line) for line in metrics.read_text().splitlines()], peak_bytes / 1e9)


def run_cohort(
    workload: Workload, options: argparse.Namespace, *more: str, launcher: Sequence[str] = ()
) -> Measured:
    with TemporaryDirectory() as folder:
        run = Path(folder, "run")
        settings = {
            "model": options.model,
            "data.train": workload.data(options.gsm8k),
            "data.shuffle": "false",
            "system_prompt": workload.system_prompt or "null",
            "reward": f"{HERE / 'scoring.py'}:{workload.reward}",
            "python": sys.executable,
            "rollout.prompts": workload.prompts,
            "rollout.group_size": GROUP_SIZE,
            "rollout.max_tokens": workload.max_tokens,
            "optimizer.lr": workload.lr,
            "steps": options.steps or workload.steps,
            "device": workload.device,
            "save.every": 0,
            "output": run,
        }
        command = [str(options.cohort), "train", *(f"{key}={value}" for key, value in settings.items())]
        measured = measure([*launcher, *command, *more], run / "metrics.jsonl", {})
        return replace(measured, plan=json.loads((run / "plan.json").read_text()))


def run_trl(workload: Workload, options: argparse.Namespace) -> Measured:
    with TemporaryDirectory() as folder:
        metrics, steps = Path(folder, "metrics.jsonl"), options.steps or TRL_STEPS
        arguments = [workload.name, options.model, workload.data(options.gsm8k), str(steps), str(metrics)]
        return measure([sys.executable, str(HERE / "trl_side.py"), *arguments], metrics, KEEP_FREED_MEMORY)
