model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: questions.jsonl, holdout: 0.05}
workflow: {tools: calculate.py:calculate, max_turns: 3}
reward: number
rollout: {prompts: 4, max_tokens: 48, max_prompt_tokens: 768}
optimizer.lr: 1e-5
steps: 8
eval.temperature: 1
