"""Keeps each result as a line of bench/results/CODE.jsonl, so that no run is made twice."""

import json
import sys
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from measure import read_lines
from workloads import ROOT

from .training import Trainer, Training, describe, file_digest

RESULTS = ROOT / "bench/results"


class Store:
    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.path = RESULTS / f"{trainer.code.key}.jsonl"
        lines = read_lines(self.path) if self.path.exists() else []
        self.results: dict[str, dict[str, Any]] = {line["key"]: line["result"] for line in lines}

    def recall_or_measure(
        self, measure: Callable[[Trainer, Training, int], Any], training: Training, seed: int
    ) -> dict[str, Any]:
        """`measure` gives a dataclass, and this gives its fields."""
        key = self.trainer.key([training, file_digest(measure)], seed)
        if key not in self.results:
            self.results[key] = asdict(measure(self.trainer, training, seed))
            line = {"key": key, "seed": seed, "result": self.results[key], "training": describe(training)}
            with self.path.open("a") as file:
                file.write(json.dumps(line, separators=(",", ":")) + "\n")
            print(f"stored {key}: {len(self.results)} results", file=sys.stderr)
        return self.results[key]
