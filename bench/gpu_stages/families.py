"""Recurrent layers, experts, windows and heads of 256: their gradient in f32, and whole steps in bf16."""

from unittest.mock import patch

import torch
from transformers import AutoModelForCausalLM
from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe as hybrid

from gpu_stages.gradient import ROWS_AT_ONCE, errors, first_step, log_probabilities, replay
from gpu_stages.trial import MOST_MEAN_GAP, Trial

# In bf16, PyTorch would send some tokens to other experts, so the gradient is compared in f32.
MOST_ERROR_IN_F32 = 0.01


def check_gradient(trial: Trial, shape: str) -> None:
    model = trial.model(shape)
    workload = trial.workload(prompts=2, max_tokens=32, steps=1)
    rows, gradient = first_step(trial, f"{shape}-f32", model, workload, "precision=f32")
    # In its chunked form, rounding spoils the decay's gradient by 3% for a head that forgets fast.
    with patch.object(hybrid, "torch_chunk_gated_delta_rule", hybrid.torch_recurrent_gated_delta_rule):
        found = errors(gradient, replay(model, rows, torch.float32, trial.options.device)[0])
    trial.record(**{f"{shape}_worst_error": max(found.values())})
    # Written so that NaN fails.
    wrong = [name for name, error in found.items() if not error <= MOST_ERROR_IN_F32]
    trial.require(not wrong, f"{shape}: the gradient is not PyTorch's, for example at {wrong[:5]}")


def time_steps(trial: Trial, shape: str) -> None:
    model = trial.model(shape)
    run = trial.train(shape, model, trial.workload(steps=2, lora_rank=16))
    metrics = ["rollout_seconds", "update_seconds", "logprob_gap_mean"]
    trial.record(**{f"{shape}_{metric}": run.warm().mean(metric) for metric in metrics})

    # The first step's adapter is still zero.
    rows = run.rollouts[:ROWS_AT_ONCE]
    peer = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).to(trial.options.device)
    with torch.no_grad():
        theirs = torch.cat(log_probabilities(peer, rows)).cpu()
    gap = (
        (theirs - torch.tensor([logprob for row in rows for logprob in row["logprobs"]])).abs().mean().item()
    )
    trial.record(**{f"{shape}_logprob_gap_mean_to_pytorch": gap})
    trial.require(gap <= MOST_MEAN_GAP, f"{shape}: the sampler's log-probabilities are not PyTorch's")


def run(trial: Trial) -> None:
    for shape in ["small-hybrid", "small-windowed"]:
        check_gradient(trial, shape)
    for shape in trial.scale.family_shapes:
        time_steps(trial, shape)
        torch.cuda.empty_cache()
