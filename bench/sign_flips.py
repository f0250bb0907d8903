"""How often a small group gives an advantage the opposite sign to a large group's, on the graded task."""

import argparse
import random
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import fmean, median, stdev
from tempfile import TemporaryDirectory

from measure import HERE, read_lines, table
from plan import SEEDS
from workloads import ROOT

# Half-way through training, when all the levels of reward occur.
SETTINGS = "steps=10 eval.every=null eval.limit=24 eval.samples=32 eval.temperature=1 save.every=0"
DRAWS = 2000
Baseline = Callable[[list[float]], float]
# The rollouts that each takes, and their baseline.
ARMS: dict[str, tuple[int, Baseline]] = {
    "mean of 2": (2, fmean),
    "mean of 3": (3, fmean),
    "mean of 8": (8, fmean),
    "median of 3": (3, median),
}


def large_groups(cohort: Path, seed: int) -> list[list[float]]:
    with TemporaryDirectory() as folder:
        command: list[str | Path] = [cohort, "train", HERE / "recipes/graded.yaml", *SETTINGS.split()]
        subprocess.run([*command, f"seed={seed}", f"output={folder}/run"], stdout=sys.stderr, check=True)
        lines = read_lines(Path(folder, "run/evaluations.jsonl"))
    rewards = defaultdict(list)
    for line in lines:
        if line["step"] > 0:
            rewards[line["task"]].append(line["reward"])
    return list(rewards.values())


def flip_rate(groups: list[list[float]], size: int, baseline: Baseline) -> float:
    """Among the advantages that are not 0."""
    draw, flips = random.Random(0), []
    for group in groups:
        truth = fmean(group)
        for small in (draw.sample(group, size) for _ in range(DRAWS)):
            centre = baseline(small)
            flips += [(reward - centre) * (reward - truth) < 0 for reward in small if reward != centre]
    return fmean(flips)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cohort", type=Path, default=ROOT / "target/release/cohort")
    cohort = parser.parse_args().cohort
    runs = [large_groups(cohort, seed) for seed in SEEDS]
    row = table("Baseline | Flipped signs, %")
    for name, (size, baseline) in ARMS.items():
        rates = [100 * flip_rate(groups, size, baseline) for groups in runs]
        row(name, f"{fmean(rates):.1f} ± {stdev(rates):.1f}")


if __name__ == "__main__":
    main()
