"""The trainer's figures under the names that TRL logs them by."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

Figures = dict[str, float]
NAMES = {
    "loss": "loss",
    "grad_norm": "grad_norm",
    "lr": "learning_rate",
    "entropy": "entropy",
    "kl": "kl",
    "clipped_share": "clip_ratio/region_mean",
    "no_signal_share": "frac_reward_zero_std",
    "tool_calls": "tools/call_frequency",
    "tool_failure_share": "tools/failure_frequency",
    "seconds": "step_time",
}
# TRL logs the latest of these, and the mean of the others since its last log.
LATEST = ("grad_norm", "learning_rate", "num_tokens")


def figures(metrics: Mapping[str, Any], samples: Sequence[Mapping[str, Any]]) -> Figures:
    """Of a step or an evaluation."""
    found = {theirs: metrics[ours] for ours, theirs in NAMES.items() if metrics.get(ours) is not None}
    if not samples:
        return found
    if lengths := known(sample.get("completion_tokens") for sample in samples):
        found["completions/mean_length"] = statistics.fmean(lengths)
        found["completions/min_length"] = min(lengths)
        found["completions/max_length"] = max(lengths)
    found["completions/clipped_ratio"] = statistics.fmean(sample["finish"] == "length" for sample in samples)
    for name in samples[0]["rewards"]:
        rewards = known(sample["rewards"][name] for sample in samples)
        found |= mean_and_deviation(rewards, f"rewards/{name}/mean", f"rewards/{name}/std")
    found |= mean_and_deviation(known(sample["reward"] for sample in samples), "reward", "reward_std")
    return {**found, **metrics.get("logged", {})}


def known(values: Iterable[float | None]) -> list[float]:
    return [value for value in values if value is not None]


def mean_and_deviation(values: list[float], mean: str, deviation: str) -> Figures:
    found = {mean: statistics.fmean(values)} if values else {}
    return {**found, deviation: statistics.stdev(values)} if len(values) > 1 else found


def summarise(steps: Sequence[Figures]) -> Figures:
    series: dict[str, list[float]] = {}
    for step in steps:
        for name, value in step.items():
            series.setdefault(name, []).append(value)
    return {
        name: values[-1] if name in LATEST else statistics.fmean(values) for name, values in series.items()
    }
