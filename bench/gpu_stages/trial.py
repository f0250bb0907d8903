"""What a stage is given: the means to train, and to report what it finds."""

import argparse
import json
import math
import subprocess
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from measure import HERE, Measured, measure_cohort, training_command
from workloads import DENSE, Workload

FINDINGS = "findings.json"
LOG = "stage.log"
# Cohort warns above this. Rounding to bf16 gives about a tenth of it.
MOST_MEAN_GAP = 0.1


@dataclass(frozen=True)
class Scale:
    """The size of the work. Each prompt has 8 completions."""

    prompts: int = 32
    max_tokens: int = 512
    # The limit where lengths vary.
    long_tokens: int = 4000
    # The model of which one reply in fifty reaches that limit.
    long_tailed_shape: str = "Qwen2.5-0.5B-long-tailed"
    # The model that the CPU's threads are timed on.
    cpu_shape: str = "SmolLM2-135M"
    # Those with recurrent layers or experts that whole steps are timed on.
    family_shapes: tuple[str, ...] = ("Qwen3.5-0.8B", "Granite-1B-A400M")


SCALES = {
    "small": Scale(
        prompts=6,
        max_tokens=32,
        long_tokens=160,
        long_tailed_shape="small-long-tailed",
        cpu_shape="small",
        family_shapes=("small-hybrid",),
    ),
    "Qwen2.5-0.5B": Scale(),
    "Qwen2.5-1.5B": Scale(),
    "Qwen2.5-3B": Scale(),
}


def write_json(path: Path, value: Any) -> None:
    """At one stroke, since the writer may be killed at any time."""
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(value, indent=2) + "\n")
    partial.replace(path)


def rounded(value: Any) -> Any:
    if not isinstance(value, float):
        return value
    # JSON has no NaN.
    return float(f"{value:.4g}") if math.isfinite(value) else str(value)


class Trial:
    """Findings are saved as they come, so those of a stage that dies are kept."""

    def __init__(
        self,
        options: argparse.Namespace,
        folder: Path,
        models: Path,
        deadline: float,
        earlier: dict[str, Any],
    ) -> None:
        self.options = options
        self.scale = SCALES[options.shape]
        self.folder = folder
        self.models = models
        self.deadline = deadline
        # The other stages' results, by name.
        self.earlier = earlier
        self.findings: dict[str, Any] = {"figures": {}, "targets": {}, "faults": []}
        folder.mkdir()
        (folder / LOG).touch()
        self.save()

    def save(self) -> None:
        write_json(self.folder / FINDINGS, self.findings)

    def log(self) -> str:
        """All that the stage and its programs have printed."""
        return (self.folder / LOG).read_text(errors="replace")

    def seconds_left(self) -> float:
        return max(0, self.deadline - time.monotonic())

    def record(self, **figures: Any) -> None:
        self.findings["figures"] |= {name: rounded(value) for name, value in figures.items()}
        self.save()

    def require(self, holds: bool, fault: str) -> None:
        """Fails the stage unless this holds. The stage goes on, to take its other figures."""
        if not holds:
            self.findings["faults"].append(fault)
            self.save()

    def aim(self, figure: str, value: float, least: float) -> None:
        """Records a speed beside its target. A miss calls for tuning, and does not fail the stage."""
        self.findings["targets"][figure] = {"least": least, "is_met": value >= least}
        self.record(**{figure: value})

    def workload(self, **changes: Any) -> Workload:
        """The usual work, in which almost every row has a gradient."""
        usual = replace(
            DENSE, prompts=self.scale.prompts, max_tokens=self.scale.max_tokens, device=self.options.device
        )
        return replace(usual, **changes)

    def model(self, shape: str | None = None) -> Path:
        """A random model, by default of `--shape`. The first stage that needs it writes it."""
        shape = shape or self.options.shape
        folder = self.models / shape
        if not (folder / "prompts.jsonl").exists():
            # Elsewhere, since a child's peak memory starts at the size of its parent.
            subprocess.run([sys.executable, HERE / "random_model.py", shape, folder], check=True)
        return folder

    def train(self, name: str, model: Path, workload: Workload, *settings: str) -> Measured:
        """Trains into the folder `name`, and requires what holds for any sound run."""
        inputs = argparse.Namespace(
            cohort=self.options.cohort, model=model, gsm8k=str(model / "prompts.jsonl"), steps=None
        )
        command = [*training_command(workload, inputs, self.folder / name), *settings]
        print("$", *command, flush=True)
        run = measure_cohort(command, self.folder / name)
        self.require(len(run.steps) == workload.steps, f"{name}: {len(run.steps)} steps were taken")
        self.require(run.mean("skipped_updates") == 0, f"{name}: a gradient was not finite")
        gap = max(step["logprob_gap_mean"] for step in run.steps)
        self.require(gap <= MOST_MEAN_GAP, f"{name}: sampler and trainer differ by {gap:.3f} on average")
        return run
