"""Whole steps at a real size: their speed against the device's limits, their memory, and `logprob_gap`."""

from statistics import fmean

from arithmetic import Sizes
from measure import Measured

from gpu_stages import device
from gpu_stages.trial import Trial

BF16_BYTES = 2


def sampling_bytes(run: Measured, group_size: int) -> float:
    """The least that a step's sampling reads: the weights once a pass, and each token's context."""
    config = run.model_config
    sizes = Sizes.of(config)
    cached_for_a_token = sizes.attention * config["num_key_value_heads"] / config["num_attention_heads"]
    # A group's completions share their prompt.
    context = len(run.rollouts[0]["prompt_ids"]) / group_size + run.mean("completion_length") / 2
    weights = (sizes.body + sizes.head) * run.mean("completion_length_max")
    return float(BF16_BYTES * (weights + run.mean("completion_tokens") * context * cached_for_a_token))


def update_flops(run: Measured) -> float:
    """One forward and one backward pass over the distinct tokens of the rows with an advantage."""
    trained = ([row for row in run.rollouts_of(step) if row["advantage"]] for step in run.steps)
    return 3 * fmean(map(Sizes.of(run.model_config).forward_flops, trained))


def run(trial: Trial) -> None:
    model = trial.model()
    workload = trial.workload(steps=4)
    steps = device.with_memory_check(trial, lambda: trial.train("run", model, workload)).warm()
    metrics = ["seconds", "rollout_seconds", "update_seconds", "completion_tokens", "trained_share"]
    trial.record(**{metric: steps.mean(metric) for metric in [*metrics, "logprob_gap_mean"]})
    trial.record(logprob_gap=max(step["logprob_gap"] for step in steps.steps))
    trial.require(steps.mean("completion_length") > 0.9 * workload.max_tokens, "the completions are short")
    trial.require(steps.mean("trained_share") > 0.8, "too few rows were trained")
    trial.require(all(step["grad_norm"] for step in steps.steps), "a step had no gradient")

    # Sampling is charged for the prompts and the rewards too.
    terabytes_a_second = sampling_bytes(steps, workload.group_size) / steps.mean("rollout_seconds") / 1e12
    tflops = update_flops(steps) / steps.mean("update_seconds") / 1e12
    trial.record(sampling_terabytes_a_second=terabytes_a_second, update_tflops=tflops)
    if limits := device.limits(trial):
        trial.aim("sampling_share_of_bandwidth", terabytes_a_second / limits.terabytes_a_second, least=0.5)
        trial.aim("update_share_of_peak", tflops / limits.tflops, least=0.4)
