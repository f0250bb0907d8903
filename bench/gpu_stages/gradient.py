"""One step's gradient in bf16, against PyTorch's in f32 for the same tokens and rewards.

After one unclipped update, Adam's mean in the checkpoint is a tenth of the gradient. Rounding errors grow
with a model's depth, so the yardstick is PyTorch's own error in bf16.
"""

from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from workloads import Workload

from gpu_stages.trial import MOST_MEAN_GAP, Trial

Row = dict[str, Any]
Gradient = dict[str, torch.Tensor]

# At the full size, these fill more than one micro-batch.
PROMPTS = 6
ROWS_AT_ONCE = 4
ADAM_MEAN_RATE = 0.1
# A parameter's relative error may be this many times PyTorch's, and this much more.
ERROR_FACTOR = 2
ERROR_MARGIN = 0.01
# Leaving out one group would be an error of 0.4, so the whole gradient's must be far below that.
MOST_ERROR = 0.15


def advantage(row: Row, rows: list[Row]) -> float:
    rewards = [other["reward"] for other in rows if other["task"] == row["task"]]
    return float((row["reward"] - fmean(rewards)) / (stdev(rewards) + 1e-4))


def log_probabilities(model: Any, rows: list[Row]) -> list[torch.Tensor]:
    """Of each row's completion. The padding comes last, where no token sees it."""
    sequences = [torch.tensor(row["prompt_ids"] + row["completion_ids"]) for row in rows]
    tokens = torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True).to(model.device)
    logits = model(tokens[:, :-1], use_cache=False).logits
    scores = logits.float().log_softmax(-1).gather(-1, tokens[:, 1:, None])[..., 0]
    return [
        score[len(row["prompt_ids"]) - 1 :][: len(row["completion_ids"])]
        for score, row in zip(scores, rows, strict=True)
    ]


def replay(folder: Path, rows: list[Row], dtype: torch.dtype, device: str) -> tuple[Gradient, float]:
    """GRPO's on-policy gradient, summed in f32, and the mean distance of the sampler's log-probabilities."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device)
    parameters = dict(model.named_parameters())
    gradient = {name: torch.zeros_like(weight, dtype=torch.float32) for name, weight in parameters.items()}
    gaps = []
    for first in range(0, len(rows), ROWS_AT_ONCE):
        batch = rows[first : first + ROWS_AT_ONCE]
        losses = []
        for row, scores in zip(batch, log_probabilities(model, batch), strict=True):
            losses.append(-advantage(row, rows) * scores.mean() / len(rows))
            gaps.append(scores.detach().cpu() - torch.tensor(row["logprobs"]))
        terms = torch.autograd.grad(torch.stack(losses).sum(), list(parameters.values()))
        for total, term in zip(gradient.values(), terms, strict=True):
            total += term
    return gradient, torch.cat(gaps).abs().mean().item()


def errors(gradient: Gradient, exact: Gradient) -> dict[str, float]:
    """Relative: of each parameter, and of the `whole`."""
    distances = torch.stack([(gradient[name] - exact[name]).norm() for name in exact])
    sizes = torch.stack([values.norm() for values in exact.values()])
    of_parameters = dict(zip(exact, (distances / sizes).tolist(), strict=True))
    return of_parameters | {"whole": (distances.norm() / sizes.norm()).item()}


def first_step(
    trial: Trial, name: str, model: Path, workload: Workload, *settings: str
) -> tuple[list[Row], Gradient]:
    """The rollouts of a run of one step, and its gradient."""
    rows = trial.train(name, model, workload, "optimizer.max_grad_norm=0", "save.every=1", *settings).rollouts
    means = load_file(
        trial.folder / name / "checkpoints/step-1/adam_mean.safetensors", device=trial.options.device
    )
    return rows, {parameter: mean / ADAM_MEAN_RATE for parameter, mean in means.items()}


def run(trial: Trial) -> None:
    model = trial.model()
    device = trial.options.device
    rows, gradient = first_step(trial, "run", model, trial.workload(prompts=PROMPTS, steps=1))

    exact, gap = replay(model, rows, torch.float32, device)
    ours = errors(gradient, exact)
    trial.record(parameters=len(exact), error=ours["whole"], logprob_gap_mean_to_pytorch=gap)
    trial.require(gap <= MOST_MEAN_GAP, "the sampler's log-probabilities are not PyTorch's")
    trial.require(ours["whole"] <= MOST_ERROR, "the gradient is not PyTorch's")

    theirs = errors(replay(model, rows, torch.bfloat16, device)[0], exact)
    shares = {name: ours[name] / (ERROR_FACTOR * theirs[name] + ERROR_MARGIN) for name in ours}
    worst = max(shares, key=lambda name: shares[name])
    trial.record(pytorch_bf16_error=theirs["whole"], worst_parameter=worst)
    trial.record(worst_error=ours[worst], worst_pytorch_bf16_error=theirs[worst])
    # Written so that NaN fails.
    wrong = [name for name, share in shares.items() if not share <= 1]
    trial.require(not wrong, f"{len(wrong)} parameters are off by more than rounding, such as {wrong[:5]}")
