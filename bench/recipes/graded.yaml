# Rewards of 0, 0.5, 1 and 1.5, for the answer and for its form, with 48 completions a step
extends: arithmetic.yaml
reward:
  - number
  - {use: regex, pattern: '^\d+ \S \d+ = -?\d+\.?$', weight: 0.5, name: form}
rollout:
  prompts: 16
  group_size: 2
