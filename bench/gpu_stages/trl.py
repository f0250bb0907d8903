"""TRL on the work of the stage `steps`, in each way that it can generate without vLLM. The fastest counts."""

import json
import math
import subprocess
import sys
from dataclasses import asdict
from typing import Any

from measure import HERE, read_lines
from workloads import Workload

from gpu_stages.trial import Trial

# Continuous batching is last, since without flash attention it may be too slow to finish.
GENERATIONS = ["generate", "continuous_batching"]
# Ending a process that holds tens of GB of a GPU takes a while.
SECONDS_TO_REPORT = 8
# Once one way has finished, another may not use up the seconds that later stages need.
SECONDS_FOR_ANOTHER_WAY = 50


def time_step(trial: Trial, workload: Workload, generation: str, time_limit: float) -> float | str:
    """The seconds of the last step, or why there are none."""
    metrics = trial.folder / generation / "metrics.jsonl"
    arguments = [json.dumps(asdict(workload)), str(trial.model()), generation, str(metrics)]
    command = [sys.executable, str(HERE / "trl_steps.py"), *arguments]
    try:
        subprocess.run(command, check=True, timeout=time_limit)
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
    fastest = math.inf
    for generation in GENERATIONS:
        time_limit = trial.seconds_left() - SECONDS_TO_REPORT
        if fastest < math.inf:
            time_limit = min(time_limit, SECONDS_FOR_ANOTHER_WAY * trial.options.time_factor)
        seconds = time_step(trial, workload, generation, time_limit)
        trial.record(**{f"seconds_with_{generation}": seconds})
        if isinstance(seconds, float) and seconds < fastest:
            fastest = seconds
            trial.record(generation=generation, seconds=seconds)
            if ours:
                trial.aim("times_faster_than_trl", seconds / ours, least=3)
    trial.require(fastest < math.inf, "TRL finished no step")
