# Teach the model of countdown_base to solve more of its puzzles, in a minute
model: runs/countdown_base
data:
  train: builtin:countdown5
  test: builtin:countdown5
  limit: 20000
reward: countdown
rollout:
  prompts: 8
  group_size: 8
  max_tokens: 100
optimizer:
  lr: 1e-4
steps: 200
eval:
  every: 50
  temperature: 1
