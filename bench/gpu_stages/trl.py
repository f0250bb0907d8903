"""TRL on the work of the stage `steps`, in each way that it can generate without vLLM. The fastest counts."""

import json
import subprocess
import sys
from dataclasses import asdict
from typing import Any

from measure import HERE, read_lines
from workloads import Workload

from gpu_stages.trial import Trial

# Continuous batching is last, since without flash attention it may be too slow to finish.
GENERATIONS = ["generate", "continuous_batching"]
SECONDS_TO_REPORT = 3


def time_step(trial: Trial, workload: Workload, generation: str) -> float | str:
    """The seconds of the last step, or why there are none."""
    metrics = trial.folder / generation / "metrics.jsonl"
    arguments = [json.dumps(asdict(workload)), str(trial.model()), generation, str(metrics)]
    command = [sys.executable, str(HERE / "trl_steps.py"), *arguments]
    try:
        subprocess.run(command, check=True, timeout=trial.seconds_left() - SECONDS_TO_REPORT)
    except subprocess.TimeoutExpired:
        return "it ran out of time"
    except subprocess.CalledProcessError:
        return "it failed"
    step: dict[str, Any] = read_lines(metrics)[-1]
    # transformers only logs an error in continuous batching, and gives what it has drawn so far.
    if step["completion_length"] < 0.9 * workload.max_tokens:
        return "its completions were cut short"
    return float(step["seconds"])


def run(trial: Trial) -> None:
    # The first step also compiles kernels and warms allocators.
    workload = trial.workload(steps=2)
    ours = trial.earlier.get("steps", {}).get("figures", {}).get("seconds")
    times = {}
    for generation in GENERATIONS:
        seconds = time_step(trial, workload, generation)
        trial.record(**{f"seconds_with_{generation}": seconds})
        if isinstance(seconds, float):
            times[generation] = seconds
    trial.require(bool(times), "TRL finished no step")
    if times:
        fastest = min(times, key=lambda generation: times[generation])
        trial.record(generation=fastest, seconds=times[fastest])
        if ours:
            trial.aim("times_faster_than_trl", times[fastest] / ours, least=3)
