"""Changes to a trainer that TRL's loop would act on, and Cohort's would never see."""

import fnmatch
from typing import Any

from cohort._binary import Error

METHODS_OF_THE_LOOP = [
    "*compute_loss",
    "training_step",
    "prediction_step",
    "evaluation_loop",
    "create_optimizer*",
    "create_scheduler",
    "get_*_dataloader",
    "_get_*_sampler",
    "_prepare_inputs",
    "_prepare_dataset",
    "_generate*",
    "_calculate_rewards",
    "_get_per_token_logps*",
    "_tool_call_loop",
    "_save",
    "_save_checkpoint",
    "_maybe_log_save_evaluate",
    "_inner_training_loop",
]
ATTRIBUTES_OF_THE_LOOP = [
    "reward_funcs",
    "reward_weights",
    "tools",
    "optimizer",
    "lr_scheduler",
    "data_collator",
    "compute_metrics",
    "ref_model",
    "generation_config",
    "beta",
]


def refuse_overrides(trainer: Any, evaluates_in_the_loop: bool) -> None:
    methods = [*METHODS_OF_THE_LOOP, *(["evaluate"] if evaluates_in_the_loop else [])]
    for kind in type(trainer).__mro__:
        if not kind.__module__.startswith("cohort.") and (name := first_match(kind, methods)):
            raise Error(f"{kind.__name__} overrides {name}, but the loop is Cohort's and would never call it")
    if name := first_match(trainer, methods + ATTRIBUTES_OF_THE_LOOP):
        raise Error(
            f"trainer.{name} was assigned, which Cohort's loop never reads; make a new trainer instead"
        )


def first_match(owner: Any, patterns: list[str]) -> str | None:
    return next((name for pattern in patterns for name in fnmatch.filter(vars(owner), pattern)), None)
