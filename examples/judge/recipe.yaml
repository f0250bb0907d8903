model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: builtin:arithmetic}
reward: {use: "judge.py:grade", kwargs: {model: gpt-4o-mini}}
reward_concurrency: 32
reward_retries: 4
rollout: {max_tokens: 48}
optimizer.lr: 1e-5
steps: 20
