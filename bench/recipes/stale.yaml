# Long enough for two refreshes of the sampler at sync.interval=20
extends: arithmetic.yaml
rollout.prompts: 4
steps: 40
eval.every: 10
