"""The stages of gpu.py. Each is a file with a function `run(trial)`, and a line in its `STAGES`."""
