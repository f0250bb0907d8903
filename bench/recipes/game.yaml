# The built-in game, paying for a win alone, and tested on games that are held out of its training data
extends: agent_quickstart
workflow.env: doors_sparse
data.holdout: 0.125
eval.every: 3
