"""The experiments of docs/results.md. `bench/experiments.py` runs them."""
