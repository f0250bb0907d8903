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
from typing import Any

import torch
from measure import Measured, common_options, run_cohort, run_trl
from random_model import PROMPT_WORDS, SHAPES, write_model, write_prompts
from workloads import GROUP_SIZE, ON_GPU, Workload

STAGES = ["check", "learn", "cohort", "trl"]
LEARNING = Workload("learning", None, prompts=8, max_tokens=16, lr=3e-4, reward="small_numbers", steps=40)
# Dense bf16 FLOP/s and bytes a second, from NVIDIA's data sheets for the SXM parts.
LIMITS = {"A100-SXM4-80GB": (312e12, 2.039e12), "H100 80GB HBM3": (989e12, 3.35e12), "H200": (989e12, 4.8e12)}


def with_random_model(shape: str, options: argparse.Namespace, scratch: Path) -> Any:
    """Points `options` at a new model and its prompts, and returns the model's config."""
    options.model, options.gsm8k = str(scratch / shape), str(scratch / f"{shape}.jsonl")
    write_prompts(shape, Path(options.gsm8k), 512)
    return write_model(shape, Path(options.model))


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


def report_shares(run: Measured, config: Any) -> None:
    """Against the least that the work needs. Sampling is charged for prompts and rewards too."""
    layers, hidden = config.num_hidden_layers, config.hidden_size
    kv = hidden // config.num_attention_heads * config.num_key_value_heads
    body = layers * hidden * (2 * hidden + 2 * kv + 3 * config.intermediate_size)
    head, tokens, length = (
        hidden * config.vocab_size,
        run.mean("completion_tokens"),
        run.mean("completion_length"),
    )
    context = PROMPT_WORDS + length / 2
    read = 2 * (body + head) * ON_GPU.max_tokens + tokens * context * layers * 2 * kv * 2
    flops = 6 * (body + head + layers * 2 * hidden * context) * tokens * run.mean("trained_share")
    flops += 6 * body * ON_GPU.prompts * PROMPT_WORDS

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
            config = with_random_model(options.shape, options, Path(scratch))
            print(
                f"\n{options.shape}, {ON_GPU.prompts * GROUP_SIZE} completions of {ON_GPU.max_tokens} tokens"
            )
        seconds = {}
        for side, train in trainers.items():
            run = train(ON_GPU, options)
            # The first step also loads kernels and warms allocators.
            run = replace(run, steps=run.steps[1:])
            seconds[side] = run.mean("seconds")
            print(f"{side}: {seconds[side]:.2f} s a step, over {len(run.steps)} steps", flush=True)
            if side == "cohort":
                report_shares(run, config)
    if len(seconds) == 2:
        print(f"TRL's time / Cohort's: {seconds['trl'] / seconds['cohort']:.2f}")


if __name__ == "__main__":
    main()
