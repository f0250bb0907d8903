# Turn notes into JSON: a warm start, then RL, in two minutes on a CPU
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: builtin:orders
  test: builtin:orders
system_prompt: Write the order as JSON with the keys name, city, item, count and urgent.
reward: json
warm_start:
  steps: 16
  lr: 1e-4
rollout:
  prompts: 8
  group_size: 8
  max_tokens: 48
optimizer:
  lr: 1e-5
steps: 4
