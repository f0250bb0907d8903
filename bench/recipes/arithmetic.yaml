# The quickstart, tested on tasks that are held out of its training data
extends: quickstart
steps: 20
rollout.prompts: 8
data.holdout: 0.125
eval.every: 5
