model: HuggingFaceTB/SmolLM2-135M-Instruct
system_prompt: Answer with one word.
data:
  train: words.csv
  template: What is the plural of "{{ word }}"?
  holdout: 0.25
reward: reward.py:right_and_brief
rollout:
  max_tokens: 16
optimizer:
  lr: 3e-5
steps: 12
eval:
  metric: {use: exact, ignore_case: true}
  by: kind
