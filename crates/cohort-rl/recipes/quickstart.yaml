# Teach a 135M model arithmetic in a minute on a CPU
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: builtin:arithmetic
  test: builtin:arithmetic
system_prompt: Answer briefly.
reward: number
rollout:
  prompts: 16
  group_size: 8
  max_tokens: 16
optimizer:
  lr: 1e-5
steps: 3
