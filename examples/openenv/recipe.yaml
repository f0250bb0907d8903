model: HuggingFaceTB/SmolLM2-135M-Instruct
system_prompt: Answer with one digit.
workflow: {env: digits_client.py:Remote, workers: 8}
algorithm: naive_grpo
rollout: {prompts: 4, max_tokens: 8, max_prompt_tokens: 256}
optimizer.lr: 1e-5
steps: 20
eval.limit: 32
