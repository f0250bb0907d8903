"""Prove Cohort on an NVIDIA GPU: check its operations, let a small model learn, and time it beside TRL.

It needs no compiler, network or pretrained model. Progress goes to stderr, and the results to stdout.
"""

import argparse
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import torch
from arithmetic import Sizes
from measure import Measured, common_options, run_cohort, run_trl
from random_model import PROMPT_WORDS, SHAPES, write_model
from workloads import ON_GPU, Workload

STAGES = ["check", "learn", "cohort", "trl"]
LEARNING = Workload("learning", None, prompts=8, max_tokens=16, lr=3e-4, reward="small_numbers", steps=40)
# Dense bf16 FLOP/s and bytes a second, from NVIDIA's data sheets for the SXM parts.
LIMITS = {"A100-SXM4-80GB": (312e12, 2.039e12), "H100 80GB HBM3": (989e12, 3.35e12), "H200": (989e12, 4.8e12)}


def with_random_model(shape: str, options: argparse.Namespace, scratch: Path) -> None:
    """Points `options` at a new model and its prompts."""
    options.model, options.gsm8k = str(scratch / shape), str(scratch / shape / "prompts.jsonl")
    write_model(shape, scratch / shape)


def learn(options: argparse.Namespace) -> None:
    print(
        "\n| small random model | reward, first 5 steps | last 5 | largest logprob_gap |\n|---|---|---|---|"
    )
    for device, more in [("cpu", []), ("cuda", []), ("cuda", ["lora.rank=8", "optimizer.lr=3e-3"])]:
        steps = run_cohort(replace(LEARNING, device=device), options, *more).steps
        first, last = (fmean(step["reward"] for step in part) for part in (steps[:5], steps[-5:]))
        gap = max(step["logprob_gap"] for step in steps)
        print(f"| {' '.join([device, *more])} | {first:.2f} | {last:.2f} | {gap:.3f} |", flush=True)
        if last < first + 0.5:
            sys.exit("the reward did not rise")


def report_shares(run: Measured) -> None:
    """Against the least that the work needs. Sampling is charged for prompts and rewards too."""
    config, sizes = run.model_config, Sizes.of(run.model_config)
    key_values = sizes.attention * config["num_key_value_heads"] / config["num_attention_heads"]
    context = PROMPT_WORDS + run.mean("completion_length") / 2
    cached = run.mean("completion_tokens") * context * key_values
    read = 2 * ((sizes.body + sizes.head) * ON_GPU.max_tokens + cached)
    trained = ([row for row in run.rollouts_of(step) if row["advantage"]] for step in run.steps)
    flops = 3 * fmean(map(sizes.forward_flops, trained))

    name = torch.cuda.get_device_name().removeprefix("NVIDIA ")
    peak, bandwidth = LIMITS.get(name, (None, None))
    for phase, work, unit, limit in [
        ("rollout", read, "TB/s", bandwidth),
        ("update", flops, "TFLOP/s", peak),
    ]:
        seconds = run.mean(f"{phase}_seconds")
        share = f", {work / seconds / limit:.1%} of the {name}'s limit" if limit else ""
        print(f"{phase}: {seconds:.3f} s, {work / seconds / 1e12:.2f} {unit}{share}")
    print(
        f"logprob_gap: {run.mean('logprob_gap'):.3f} at most, {run.mean('logprob_gap_mean'):.4f} on average"
    )


def main() -> None:
    parser = common_options(__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="Qwen2.5-1.5B", help="default: %(default)s")
    parser.add_argument("--only", nargs="+", choices=STAGES, default=STAGES, help="default: all")
    options = parser.parse_args()
    if "check" in options.only and subprocess.call([options.cohort, "doctor", "--python", sys.executable]):
        sys.exit("the check failed")
    with TemporaryDirectory() as scratch:
        if "learn" in options.only:
            with_random_model("small", options, Path(scratch))
            learn(options)
        trainers = {
            side: run for side, run in [("cohort", run_cohort), ("trl", run_trl)] if side in options.only
        }
        if trainers:
            with_random_model(options.shape, options, Path(scratch))
            completions = ON_GPU.prompts * ON_GPU.group_size
            print(f"\n{options.shape}, {completions} completions of {ON_GPU.max_tokens} tokens")
        seconds = {}
        for side, train in trainers.items():
            run = train(ON_GPU, options)
            # The first step also loads kernels and warms allocators.
            run = replace(run, steps=run.steps[1:])
            seconds[side] = run.mean("seconds")
            print(f"{side}: {seconds[side]:.2f} s a step, over {len(run.steps)} steps", flush=True)
            if side == "cohort":
                report_shares(run)
    if len(seconds) == 2:
        print(f"TRL's time / Cohort's: {seconds['trl'] / seconds['cohort']:.2f}")


if __name__ == "__main__":
    main()
