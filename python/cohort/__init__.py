"""Group-relative reinforcement learning for language models. `cohort.trl` has TRL's trainers."""

from cohort._binary import Error
from cohort._run import Run, train

__all__ = ["Error", "Run", "train"]
