"""What is measured of each run in the laboratory. This file's text is part of every result's key."""

import json
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

from measure import read_lines

from .training import Settings, Trainer, Training

FINAL_SAMPLES = 8
FINAL_TEST: Settings = {"eval.samples": FINAL_SAMPLES}
# A step's `entropy` covers only the tokens that its method trains on. So every final model takes this
# same step, whose entropy term trains on all of them.
PROBE: Settings = {
    "algorithm": "reinforce",
    "algorithm.entropy_coef": 1,
    "algorithm.kl_coef": 0,
    "algorithm.teacher_coef": 0,
    "data.test": None,
    "optimizer.minibatch_rows": None,
    "rollout.group_size": 2,
    "rollout.prompts": 64,
    "steps": 1,
    "sync": None,
    "teacher": None,
}


@dataclass(frozen=True)
class Measures:
    # Of the final model. Accuracies are in percent.
    accuracy: float
    pass_at_8: float
    entropy: float
    reply_tokens: float
    # The accuracy of the smaller tests during training, from the start.
    curve: list[float]
    # Of training, without its tests.
    seconds: float
    cpu_seconds: float
    samples: int
    updates: int
    # Means over the steps, or `None` where the run has no such figure.
    turns: float | None
    kl: float | None
    staleness: float | None
    no_signal_share: float | None
    trained_share: float | None
    clipped_share: float | None
    grad_norm: float | None


def mean_of(steps: list[dict[str, Any]], name: str) -> float | None:
    values = [step[name] for step in steps if step.get(name) is not None]
    return float(f"{fmean(values):.4g}") if values else None


def percent(share: float) -> float:
    return round(100 * share, 3)


def train_and_measure(trainer: Trainer, training: Training, seed: int) -> Measures:
    with TemporaryDirectory() as folder:
        run = Path(folder, "run")
        cpu_seconds = trainer.train(training, seed, run).cpu_seconds
        test = json.loads(trainer.run("eval", run, *trainer.arguments(FINAL_TEST, seed), "--json").output)
        probed = Path(folder, "probe")
        trainer.train(Training(str(run / "config.yaml"), {**PROBE, "model": str(run)}), seed, probed)
        (probe,) = read_lines(probed / "metrics.jsonl")
        lines = read_lines(run / "metrics.jsonl")

    steps = [line for line in lines if "seconds" in line]
    tests = [percent(line["eval_accuracy"]) for line in lines if "eval_accuracy" in line]
    # This share was taken before the last test, so the time of one more test has to be added.
    testing = steps[-1]["share_of_seconds"]["evaluating"]
    training_share = (1 - testing) / (1 + testing / (len(tests) - 1))
    return Measures(
        accuracy=percent(test["accuracy"]),
        pass_at_8=percent(test["pass_at"][str(FINAL_SAMPLES)]),
        entropy=round(probe["entropy"], 4),
        reply_tokens=round(probe["completion_length"], 2),
        curve=tests,
        seconds=round(sum(step["seconds"] for step in steps), 1),
        cpu_seconds=round(cpu_seconds * training_share, 1),
        samples=sum(step.get("episodes", 0) for step in steps),
        updates=sum(step["updates"] for step in steps),
        turns=mean_of(steps, "turns"),
        kl=mean_of(steps, "kl"),
        staleness=mean_of(steps, "staleness_mean"),
        no_signal_share=mean_of(steps, "no_signal_share"),
        trained_share=mean_of(steps, "trained_share"),
        clipped_share=mean_of(steps, "clipped_share"),
        grad_norm=mean_of(steps, "grad_norm"),
    )
