"""A small model learns to prefer one-digit numbers, with all its weights and with LoRA."""

from statistics import fmean

from gpu_stages.trial import Trial

# The reward begins near 0.3. Chance moves the mean of three steps by about 0.03.
LEAST_RISE = 0.25


def run(trial: Trial) -> None:
    model = trial.model("tiny")
    workload = trial.workload(prompts=2, max_tokens=8, reward="small_numbers", lr=3e-3, steps=16)
    for name, settings in {"all_weights": [], "lora": ["lora.rank=8", "optimizer.lr=1e-2"]}.items():
        rewards = [step["reward"] for step in trial.train(name, model, workload, *settings).steps]
        first = fmean(rewards[:3])
        last = fmean(rewards[-3:])
        trial.record(**{f"{name}_first_reward": first, f"{name}_last_reward": last})
        trial.require(last >= first + LEAST_RISE, f"{name}: the reward rose by less than {LEAST_RISE}")
