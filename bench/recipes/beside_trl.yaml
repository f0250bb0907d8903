# The quickstart as trl_learning.py has it: the same order of tasks, and the same judge
extends: quickstart
steps: 20
rollout.prompts: 8
data.shuffle: false
reward: ../scoring.py:last_number
eval.metric: ../scoring.py:last_number
eval.every: 5
