"""Run experiments of plan.py. Each prints a Markdown table, and draws a chart into docs/results.

A run's figures are kept in bench/results, and it is repeated only if its file is deleted.
"""

import argparse
import json
import os
import re
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from statistics import fmean, stdev
from tempfile import TemporaryDirectory
from typing import Any

from matplotlib import pyplot
from measure import HERE, KEEP_FREED_MEMORY, read_lines, table
from plan import EXPERIMENTS, SEEDS, TRL, Experiment
from workloads import ROOT

TIMES = ["seconds", "update_seconds"]
# Those of every experiment, since two may share a run.
METRICS = sorted({name for one in EXPERIMENTS.values() for name in one.metrics} - set(TIMES))


@dataclass(frozen=True)
class Run:
    # Test accuracy, and the steps after which it was measured.
    accuracy: list[float]
    tested: list[int]
    metrics: dict[str, list[float]]

    @property
    def elapsed(self) -> list[float]:
        """The seconds of training before each test."""
        seconds = [0, *accumulate(self.metrics["seconds"])]
        return [seconds[step] for step in self.tested]

    @property
    def worst_fall(self) -> float:
        """From the best test before it."""
        return max(
            best - now for best, now in zip(accumulate(self.accuracy, max), self.accuracy, strict=True)
        )


def spread(values: list[float], scale: int = 100) -> str:
    return f"{scale * fmean(values):.1f} ± {scale * stdev(values):.1f}"


def run_and_read(cohort: Path, recipe: str, settings: str, seed: int, log: str) -> list[dict[str, Any]]:
    """Trains in a folder that is then deleted, and gives the lines of one of its files."""
    with TemporaryDirectory() as folder:
        run, source = Path(folder, "run"), str(HERE / "recipes" / recipe)
        changes = f"{settings} seed={seed} save.every=0".split()
        command = [str(cohort), "train", source, *changes, f"output={run}"]
        environment = None
        if settings == TRL:
            environment = os.environ | KEEP_FREED_MEMORY
            command = [sys.executable, str(HERE / "trl_learning.py"), str(seed), str(run)]
        subprocess.run(command, stdout=sys.stderr, env=environment, check=True)
        return read_lines(run / log)


def train(cohort: Path, experiment: Experiment, settings: str, seed: int) -> Run:
    lines = run_and_read(cohort, experiment.recipe, settings, seed, "metrics.jsonl")
    tests = [line for line in lines if "seconds" not in line]
    steps = [line for line in lines if "seconds" in line]
    kept = METRICS + TIMES if experiment.is_timed else METRICS
    known = [name for name in kept if all(step.get(name) is not None for step in steps)]
    metrics = {name: [float(f"{step[name]:.4g}") for step in steps] for name in known}
    return Run([round(test["eval_accuracy"], 4) for test in tests], [test["step"] for test in tests], metrics)


def recall_or_train(cohort: Path, experiment: Experiment, settings: str, seed: int) -> Run:
    name = "-".join(re.findall(r"[\w.]+", f"{Path(experiment.recipe).stem} {settings} {seed}"))
    file = HERE / "results" / f"{name}.json"
    if not file.exists():
        run = train(cohort, experiment, settings, seed)
        file.parent.mkdir(exist_ok=True)
        file.write_text(json.dumps(vars(run), separators=(",", ":")) + "\n")
    return Run(**json.loads(file.read_text()))


def print_table(experiment: Experiment, arms: dict[str, list[Run]]) -> None:
    names = "".join(f" | `{name}`" for name in experiment.metrics)
    row = table(
        f"| Final accuracy | Mean over the tests | Worst fall{' | Seconds' * experiment.is_timed}{names}"
    )
    for name, runs in arms.items():
        metrics = [[x for run in runs for x in run.metrics.get(metric, [])] for metric in experiment.metrics]
        row(
            name,
            spread([run.accuracy[-1] for run in runs]),
            spread([fmean(run.accuracy[1:]) for run in runs]),
            spread([run.worst_fall for run in runs]),
            *([spread([run.elapsed[-1] for run in runs], 1)] if experiment.is_timed else []),
            *(f"{fmean(values):.3g}, at most {max(values):.3g}" if values else "" for values in metrics),
        )


def draw(experiment: Experiment, arms: dict[str, list[Run]], path: Path) -> None:
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "cohort", "font.size": 9})
    scales: dict[str, Callable[[Run], Sequence[float]]] = {"step": lambda run: run.tested}
    if experiment.is_timed:
        scales["seconds of training"] = lambda run: run.elapsed
    size = (3.2 * len(scales) + 2.8, 2.6)
    figure, (panels,) = pyplot.subplots(
        1, len(scales), figsize=size, sharey=True, squeeze=False, layout="constrained"
    )
    for axes, (label, scale) in zip(panels, scales.items(), strict=True):
        for name, runs in arms.items():
            x = list(map(fmean, zip(*map(scale, runs), strict=True)))
            tests = [[100 * y for y in test] for test in zip(*(run.accuracy for run in runs), strict=True)]
            axes.plot(x, list(map(fmean, tests)), label=name)
            axes.fill_between(x, list(map(min, tests)), list(map(max, tests)), alpha=0.15)
        axes.set(xlabel=label)
        axes.xaxis.get_major_locator().set_params(integer=True)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set(ylabel="test accuracy, %")
    panels[-1].legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=EXPERIMENTS)
    parser.add_argument("--cohort", type=Path, default=ROOT / "target/release/cohort")
    options = parser.parse_args()
    for name in options.names:
        experiment = EXPERIMENTS[name]
        # Seed by seed, so that a machine whose speed drifts treats all arms alike.
        arms: dict[str, list[Run]] = {arm: [] for arm in experiment.arms}
        for seed in SEEDS:
            for arm, settings in experiment.arms.items():
                arms[arm].append(recall_or_train(options.cohort, experiment, settings, seed))
        print_table(experiment, arms)
        draw(experiment, arms, ROOT / "docs/results" / f"{name}.svg")


if __name__ == "__main__":
    main()
