# The built-in game, which rewards only a win
extends: agent_quickstart
eval.every: 3
