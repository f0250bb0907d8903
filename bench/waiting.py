"""What a run waits for: long replies, slow environments, long prompts and checkpoints."""

import argparse
import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate, pairwise
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory
from typing import Any

from measure import HERE, Measured, common_options, measure, read_lines, run_cohort, run_trl, table
from workloads import DENSE, LONG_PROMPTS

MAX_STALENESS = 4
LONGEST_REPLY = 4000
# SmolLM2 has a token for each digit.
LONG_PROMPT = "0123456789" * 397
CHECKPOINTED_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
# Writing its checkpoint to the slow disk takes 43 s.
SECONDS_BESIDE_WRITE = 50


@contextmanager
def on_random_model(options: argparse.Namespace, shape: str) -> Iterator[argparse.Namespace]:
    with TemporaryDirectory() as folder:
        subprocess.run([sys.executable, HERE / "random_model.py", shape, folder], check=True)
        yield argparse.Namespace(**vars(options) | {"model": folder, "gsm8k": f"{folder}/prompts.jsonl"})


def total(run: Measured, metric: str) -> float:
    return sum(step[metric] for step in run.steps)


def replies(options: argparse.Namespace) -> None:
    row = table(
        "`sync.max_staleness` | Median length | At the limit | Tokens trained | Passes | Mean staleness"
    )
    # At a rate of 0, both runs draw the same replies.
    workload = replace(DENSE, prompts=8, max_tokens=LONGEST_REPLY, lr=0, steps=20)
    with on_random_model(options, "tiny-long-tailed") as inputs:
        for staleness in [0, MAX_STALENESS]:
            run = run_cohort(workload, inputs, f"sync.max_staleness={staleness}")
            lengths = [len(line["completion_ids"]) for line in run.rollouts]
            row(
                str(staleness),
                f"{median(lengths):.0f}",
                f"{lengths.count(LONGEST_REPLY) / len(lengths):.1%}",
                f"{sum(lengths):,}",
                f"{total(run, 'sampling_passes'):,}",
                f"{fmean(line['step'] - 1 - line['version'] for line in run.rollouts):.1f}",
            )


def environments(options: argparse.Namespace) -> None:
    row = table("Settings | Seconds a step | Of those, waiting")
    workload = replace(DENSE, prompts=4, max_tokens=8, steps=15)
    game = [f"workflow.env={HERE / 'slow_game.py'}:SlowGame", "reward=null"]
    outlasting = f"sync.max_staleness={MAX_STALENESS}"
    with on_random_model(options, "small") as inputs:
        for settings in [[], [outlasting], [outlasting, "workflow.episodes_per_worker=16"]]:
            run = run_cohort(workload, inputs, *game, *settings)
            waiting = total(run, "waiting_seconds") / total(run, "seconds")
            row(" ".join(settings) or "the defaults", f"{run.mean('seconds'):.1f}", f"{waiting:.0%}")


def prompts(options: argparse.Namespace) -> None:
    row = table("Samples | Prompt | Seconds a step | Update | Peak memory | TRL's seconds | Times faster")
    with TemporaryDirectory() as folder:
        data = Path(folder, "prompts.jsonl")
        data.write_text(3 * (json.dumps({"question": LONG_PROMPT, "answer": "0"}) + "\n"))
        inputs = argparse.Namespace(**vars(options) | {"gsm8k": str(data)})
        for workload in LONG_PROMPTS:
            run = run_cohort(workload, inputs).warm()
            # Two samples often tie, and their step then has nothing to compute.
            run = replace(run, steps=[step for step in run.steps if step["trained_share"] > 0])
            trl = run_trl(workload, argparse.Namespace(**vars(inputs) | {"steps": 1})).mean("seconds")
            row(
                str(workload.group_size),
                str(len(run.rollouts[0]["prompt_ids"])),
                f"{run.mean('seconds'):.1f}",
                f"{run.mean('update_seconds'):.1f}",
                f"{run.peak_gb:.1f} GB",
                f"{trl:.1f}",
                f"{trl / run.mean('seconds'):.1f}",
            )


def checkpoints(options: argparse.Namespace) -> None:
    """Every step learns the same example, so its time above the median is noise, or a write beside it."""
    row = table(
        "Disk | Minutes | Checkpoints | Seconds standing still | Seconds of slower steps | Share of the run"
    )
    with TemporaryDirectory() as folder:
        library = Path(folder, "slow_disk.so")
        subprocess.run(["cc", "-shared", "-fPIC", "-o", library, HERE / "slow_disk.c"], check=True)
        data = Path(folder, "example.jsonl")
        data.write_text(json.dumps({"prompt": "Count.", "completion": LONG_PROMPT[:600]}))
        settings = [f"model={CHECKPOINTED_MODEL}", "algorithm=sft", f"data.train={data}"]
        for disk, environment in {"100 MB/s": {"LD_PRELOAD": str(library)}, "as it is": {}}.items():
            with TemporaryDirectory() as run:
                command = [
                    str(options.cohort),
                    "train",
                    *settings,
                    f"steps={options.steps or 1300}",
                    f"output={run}",
                ]
                row(disk, *cost_of_checkpoints(measure(command, Path(run, "metrics.jsonl"), environment)))


def cost_of_checkpoints(run: Measured) -> list[str]:
    seconds = [step["seconds"] for step in run.steps]
    ends = list(accumulate(seconds))
    shares: list[Any] = [step["share_of_seconds"] for step in run.steps]
    saving = [end * share["saving"] / share["updating"] for end, share in zip(ends, shares, strict=True)]
    stops = (later - earlier for earlier, later in pairwise(saving))
    starts = [end for end, stop in zip(ends, stops, strict=False) if stop > 1]
    is_beside_write = [any(0 < end - start < SECONDS_BESIDE_WRITE for start in starts) for end in ends]
    usual = median(seconds)
    slowed = sum(
        taken - usual for taken, is_beside in zip(seconds, is_beside_write, strict=True) if is_beside
    )
    whole = ends[-1] + saving[-1]
    share = (saving[-1] + slowed) / whole
    return [f"{whole / 60:.0f}", str(len(starts)), f"{saving[-1]:.1f}", f"{slowed:.1f}", f"{share:.1%}"]


def learning(options: argparse.Namespace) -> None:
    row = table("Recipe | `sync.max_staleness` | Mean staleness | Test accuracy, seeds 0 to 2")
    for recipe in ["quickstart", "agent_quickstart"]:
        for staleness in [0, MAX_STALENESS]:
            runs = [
                metrics_of(options, recipe, f"sync.max_staleness={staleness}", f"seed={seed}")
                for seed in range(3)
            ]
            steps = [line for lines in runs for line in lines if "staleness" in line]
            row(
                f"`{recipe}`",
                str(staleness),
                f"{fmean(step.get('staleness_mean') or 0 for step in steps):.1f}",
                ", ".join(f"{lines[-1]['eval_accuracy']:.1%}" for lines in runs),
            )


def metrics_of(options: argparse.Namespace, *settings: str) -> list[dict[str, Any]]:
    with TemporaryDirectory() as run:
        command = [options.cohort, "train", *settings, "save.every=0", f"output={run}"]
        subprocess.run(command, stdout=sys.stderr, check=True)
        return read_lines(Path(run, "metrics.jsonl"))


def main() -> None:
    parts = {part.__name__: part for part in [replies, environments, prompts, learning, checkpoints]}
    parser = common_options(__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts), help="default: all")
    options = parser.parse_args()
    for name in options.only:
        parts[name](options)


if __name__ == "__main__":
    main()
