model: HuggingFaceTB/SmolLM2-135M-Instruct
system_prompt: Answer with one digit.
workflow: {env: game.py:Guess, max_turns: 4}
algorithm: {preset: naive_grpo, invalid_penalty: 0.1, scale: none}
rollout: {prompts: 4, max_tokens: 8, max_prompt_tokens: 256}
optimizer.lr: 1e-5
steps: 20
eval.limit: 32
