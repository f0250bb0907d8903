"""TRL's trainers, run by Cohort: `from cohort.trl import GRPOConfig, GRPOTrainer`."""

from cohort.trl._config import GRPOConfig, SFTConfig
from cohort.trl._grpo import GRPOTrainer
from cohort.trl._sft import SFTTrainer

__all__ = ["GRPOConfig", "GRPOTrainer", "SFTConfig", "SFTTrainer"]
