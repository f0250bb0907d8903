"""Replies with a long tail of lengths, with and without `sync.max_staleness`."""

from dataclasses import replace

from measure import Measured

from gpu_stages.trial import Trial

MAX_STALENESS = 4


def per_million_tokens(run: Measured, metric: str) -> float:
    return 1e6 * run.mean(metric) / run.mean("completion_tokens")


def run(trial: Trial) -> None:
    model = trial.model(trial.scale.long_tailed_shape)
    # Two rounds of all that may be in flight.
    steps = 2 * (MAX_STALENESS + 1)
    workload = trial.workload(prompts=8, max_tokens=trial.scale.long_tokens, steps=steps)
    outlasting = trial.train("outlasting", model, workload, f"sync.max_staleness={MAX_STALENESS}")
    trial.record(**{name: outlasting.mean(name) for name in ["seconds", "sampling_passes", "staleness_mean"]})
    staleness = max(step["staleness"] for step in outlasting.steps)
    trial.require(0 < staleness <= MAX_STALENESS, f"the oldest row was {staleness} steps stale")

    waiting = trial.train("waiting", model, replace(workload, steps=2))
    ratios = {
        metric: per_million_tokens(waiting, metric) / per_million_tokens(outlasting, metric)
        for metric in ["sampling_passes", "seconds"]
    }
    trial.record(times_faster=ratios["seconds"])
    trial.aim("times_fewer_passes", ratios["sampling_passes"], least=2)
