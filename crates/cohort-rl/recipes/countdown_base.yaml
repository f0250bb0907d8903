# Teach a tiny model the rules of Countdown, from random weights, in a few minutes and with no download
model: builtin:countdown
init: random
algorithm: sft
data:
  train: builtin:countdown5
rollout:
  prompts: 32
  max_tokens: 100
optimizer:
  lr: 2e-3
  warmup: 50
  schedule: linear
steps: 3000
output: runs/countdown_base
