"""A small model learns to prefer one-digit numbers, with all its weights and with LoRA, also on 4 bits."""

from statistics import fmean

from gpu_stages.trial import Trial

# For means of three steps. Over 16 seeds, they began between 0.25 and 0.43, and ended between 0.8 and 1.
MOST_AT_FIRST = 0.5
LEAST_AT_LAST = 0.7


def run(trial: Trial) -> None:
    model = trial.model("tiny")
    workload = trial.workload(prompts=2, max_tokens=8, reward="small_numbers", lr=3e-3, steps=24)
    lora = ["lora.rank=8", "optimizer.lr=5e-3"]
    for name, settings in {"all_weights": [], "lora": lora, "nf4": [*lora, "quantize=nf4"]}.items():
        rewards = [step["reward"] for step in trial.train(name, model, workload, *settings).steps]
        first = fmean(rewards[:3])
        last = fmean(rewards[-3:])
        trial.record(**{f"{name}_first_reward": first, f"{name}_last_reward": last})
        has_learned = first <= MOST_AT_FIRST and last >= LEAST_AT_LAST
        trial.require(has_learned, f"{name}: the reward went from {first:.2f} to {last:.2f}")
