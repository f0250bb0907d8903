# A generator, a verifier and a refiner that share one model, on GSM8K, as AReaL trains them
# workflow=single is the baseline with one agent. The published rollouts are up to 2 steps stale: sync.max_staleness=2.
model: Qwen/Qwen2.5-3B-Instruct
data:
  train: openai/gsm8k:main:train
  test: openai/gsm8k:main:test
system_prompt: Reason step by step, then give the final answer in \boxed{}.
reward: math
workflow:
  roles:
    - name: generator
      prompt: "{{ prompt }}"
    - name: verifier
      system: You review a draft solution. Say where it goes wrong, if it does, but do not solve the problem.
      prompt: "Problem:\n{{ prompt }}\n\nDraft:\n{{ generator }}"
    - name: refiner
      prompt: "Problem:\n{{ prompt }}\n\nDraft:\n{{ generator }}\n\nReview:\n{{ verifier }}\n\nWrite a revised solution."
algorithm: marti
rollout:
  prompts: 256
  group_size: 4
  max_tokens: 1600
  max_prompt_tokens: 1024
optimizer:
  lr: 1e-5
  warmup: 0.001
  weight_decay: 0.017
epochs: 100
seed: 1
