# At sync.interval=20, the first half is sampled by the untrained model and the second by that of step 20
extends: arithmetic.yaml
rollout.prompts: 4
steps: 40
eval.every: 10
