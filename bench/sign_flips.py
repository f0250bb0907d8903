"""How often a small group gives an advantage the opposite sign to a large group's, on the graded task."""

import argparse
import random
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import fmean, median

from experiments import run_and_read, spread
from measure import table
from plan import SEEDS
from workloads import ROOT

# Half-way through training, when all the levels of reward occur.
SETTINGS = "steps=10 eval.every=null eval.limit=24 eval.samples=32 eval.temperature=1"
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
    rewards = defaultdict(list)
    for line in run_and_read(cohort, "graded.yaml", SETTINGS, seed, "evaluations.jsonl"):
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
        row(name, spread([flip_rate(groups, size, baseline) for groups in runs]))


if __name__ == "__main__":
    main()
