"""Completions whose lengths vary as in real runs, with a KL term, a checkpoint and a resume."""

import json
from dataclasses import replace
from pathlib import Path
from statistics import median

from shapes import SHAPES

from gpu_stages import device
from gpu_stages.trial import Trial

# The token limit, in mean lengths. Half of the completions then take a sixth of it, and one in 50 reaches it.
LIMIT_IN_MEANS = 4


def model_that_stops(trial: Trial) -> Path:
    """A random model draws all words about equally often, so the share that end a reply sets its length."""
    folder = trial.folder / "model"
    folder.mkdir()
    for file in trial.model().iterdir():
        (folder / file.name).symlink_to(file)
    vocabulary = SHAPES[trial.options.shape].vocabulary
    end_tokens = list(range(vocabulary * LIMIT_IN_MEANS // trial.scale.long_tokens))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": end_tokens}))
    return folder


def run(trial: Trial) -> None:
    model = model_that_stops(trial)
    limit = trial.scale.long_tokens
    workload = trial.workload(max_tokens=limit, lr=1e-4, steps=1)
    kl = "algorithm.kl_coef=0.04"
    before = device.with_memory_check(trial, lambda: trial.train("run", model, workload, kl, "save.every=1"))
    trial.record(**{name: before.mean(name) for name in ["rollout_seconds", "update_seconds", "logprob_gap"]})

    after = trial.train("run", model, replace(workload, steps=2), kl, "--resume", str(trial.folder / "run"))
    first, second = after.steps
    lengths = [len(row["completion_ids"]) for row in after.rollouts]
    trial.record(median_length=median(lengths), longest=max(lengths), at_the_limit=lengths.count(limit))
    trial.record(first_kl=first["kl"], resumed_kl=second["kl"], resumed_seconds=second["seconds"])
    is_varied = median(lengths) < limit / 3 and max(lengths) > limit * 2 / 3
    trial.require(is_varied, "the completions are not mostly short with a few long ones")
    trial.require(first == before.steps[0], "the run started again instead of resuming")
    # The first step's policy is the reference. The second's differs from it only if the update was restored.
    trial.require(second["kl"] > 3 * first["kl"], "the resumed policy does not differ from the reference")
