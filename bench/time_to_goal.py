"""What a user waits for: the time from launch until a model gets half of the quickstart's test right.

Both trainers take the workload `quickstart`, and are tested after every step. The time of the tests
is left out.
"""

import argparse
import sys
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from measure import HERE, KEEP_FREED_MEMORY, measure, run_cohort
from workloads import QUICKSTART

GOAL = 0.5


@dataclass(frozen=True)
class Wait:
    steps: int
    seconds: float


def cohort_to_goal(options: argparse.Namespace, seed: int) -> Wait:
    """One run finds the number of steps. Another, which repeats it to the byte, times them."""
    tested = ["data.test=builtin:arithmetic", "eval.metric=number", "eval.every=1", "steps=10"]
    lines = run_cohort(QUICKSTART, options, f"seed={seed}", *tested).steps
    steps = next((int(line["step"]) for line in lines if line.get("eval_accuracy", 0) >= GOAL), None)
    if steps is None:
        sys.exit(f"Cohort did not reach {GOAL:.0%} with seed {seed}")
    return Wait(steps, run_cohort(QUICKSTART, options, f"seed={seed}", f"steps={steps}").seconds_to_last_step)


def trl_to_goal(seed: int) -> Wait:
    with TemporaryDirectory() as folder:
        command = [sys.executable, str(HERE / "trl_learning.py"), str(seed), folder, str(GOAL)]
        run = measure(command, Path(folder, "metrics.jsonl"), KEEP_FREED_MEMORY)
    tests = [line for line in run.steps if "eval_accuracy" in line]
    if tests[-1]["eval_accuracy"] < GOAL:
        sys.exit(f"TRL did not reach {GOAL:.0%} with seed {seed}")
    return Wait(
        int(tests[-1]["step"]), run.seconds_to_last_step - sum(test["test_seconds"] for test in tests)
    )
