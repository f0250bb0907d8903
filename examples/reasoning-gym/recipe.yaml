model: HuggingFaceTB/SmolLM2-135M-Instruct
system_prompt: Reply with the answer alone.
data: {train: tasks.jsonl, holdout: 0.1}
reward: gym_task.py:score
rollout: {max_tokens: 16}
optimizer.lr: 1e-5
steps: 20
eval: {by: metadata.source_dataset}
