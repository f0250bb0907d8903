model: HuggingFaceTB/SmolLM2-135M-Instruct
system_prompt: Answer in one short sentence.
data:
  train: topics.csv
  template: Describe {{ topic }}.
  holdout: 0.25
reward: tone.py:cheerful
reward_concurrency: 16
rollout:
  prompts: 2
  max_tokens: 20
optimizer:
  lr: 3e-5
steps: 8
