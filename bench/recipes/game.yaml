# The built-in game, which rewards each room passed and ends at the first wrong door
extends: agent_quickstart
eval.every: 3
