"""Runs the binary under test and reads what it wrote."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
BINARY = Path(os.environ.get("COHORT_BIN", ROOT / "target/release/cohort")).absolute()
SHARED = Path(os.environ.get("COHORT_SHARED", ROOT.parent / "shared")).absolute()
TINY_MODELS = ROOT / "fixtures/models"
FAMILIES = sorted(folder.name for folder in TINY_MODELS.iterdir())
DENSE_REWARD = f"{ROOT / 'bench/scoring.py'}:dense"

# The checks hold the CPU to the bit. `test_replay.py` also suits a GPU: set COHORT_REAL_GPU.
if "COHORT_REAL_GPU" not in os.environ:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

# For `import cohort`, here and in the scripts that the checks start.
os.environ["COHORT_BIN"] = str(BINARY)
os.environ["PYTHONPATH"] = str(ROOT / "python")

Line = dict[str, Any]


def cohort(*arguments: str, stdin: str = "") -> str:
    done = subprocess.run([BINARY, *arguments], input=stdin, capture_output=True, text=True, check=False)
    assert done.returncode == 0, f"cohort {' '.join(arguments)}\n{done.stderr}"
    return done.stdout


def parse_lines(text: str) -> list[Line]:
    # Not splitlines(), which also cuts at separators that a JSON string may hold.
    return [json.loads(line) for line in text.split("\n") if line]


def answers(lines: list[Line], *arguments: str) -> list[Line]:
    """Runs a command that reads and prints JSON Lines."""
    return parse_lines(cohort(*arguments, stdin="".join(json.dumps(line) + "\n" for line in lines)))


@dataclass(frozen=True)
class Run:
    folder: Path

    @property
    def model(self) -> Path:
        return self.folder / "model"

    def lines(self, name: str) -> list[Line]:
        return parse_lines((self.folder / name).read_text())

    def steps(self) -> list[Line]:
        return [line for line in self.lines("metrics.jsonl") if "grad_norm" in line]

    def accuracies(self) -> list[float]:
        return [line["eval_accuracy"] for line in self.lines("metrics.jsonl") if "eval_accuracy" in line]

    def rollouts(self, step: int) -> list[Line]:
        return [line for line in self.lines("rollouts.jsonl") if line["step"] == step]


def train(scratch: Path, *arguments: str, python: str | Path = sys.executable) -> Run:
    cohort("train", "save.every=0", *arguments, f"python={python}", f"output={scratch / 'run'}")
    return Run(scratch / "run")
