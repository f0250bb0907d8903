"""A config as options of the trainer's TRL dialect, which knows TRL's defaults and refuses what it lacks."""

import dataclasses
import os
from typing import Any, TypeVar

from cohort._binary import Error
from cohort.trl._config import TrainingConfig

Config = TypeVar("Config", bound=TrainingConfig)
# The trainer class acts on these itself. The token has no place on a command line.
KEPT_HERE = {
    "cohort_settings",
    "reward_weights",
    "resume_from_checkpoint",
    "load_best_model_at_end",
    "metric_for_best_model",
    "greater_is_better",
    "eval_on_start",
    "logging_strategy",
    "logging_steps",
    "logging_first_step",
    "disable_tqdm",
    "hub_token",
}
# Options for loading a model that only PyTorch needs, and that are secret or are no text.
OF_LOADING = {"device_map", "use_kernels", "token", "quantization_config"}
MOST_CHECKPOINTS = 1_000_000_000


def adopt(args: Any, kind: type[Config]) -> Config:
    """Takes transformers' `TrainingArguments` too, and TRL's own configs."""
    if isinstance(args, kind):
        return args
    if not dataclasses.is_dataclass(args) or isinstance(args, TrainingConfig | type):
        raise Error(f"args must be a {kind.__name__}, not {type(args).__name__}")
    # Their constructors fill in fields that nobody gave.
    derived = {
        "accelerator_config",
        "fsdp",
        "fsdp_config",
        "debug",
        "do_eval",
        "local_rank",
        "steps_per_generation",
    }
    names = {field.name for field in dataclasses.fields(kind)} - derived
    return kind(**{name: getattr(args, name) for name in names if hasattr(args, name)})


def options(args: TrainingConfig, kind: type[TrainingConfig]) -> dict[str, Any]:
    """Those that differ from the default. A subclass of `kind` may have more fields, for the script."""
    usual = kind()
    names = [field.name for field in dataclasses.fields(kind) if field.name not in KEPT_HERE]
    given = {name: getattr(args, name) for name in names if getattr(args, name) != getattr(usual, name)}
    given["output_dir"] = os.path.expanduser(str(args.output_dir))
    if isinstance(loading := given.get("model_init_kwargs"), dict):
        given["model_init_kwargs"] = {
            name: str(value).removeprefix("torch.") if name.endswith("dtype") else value
            for name, value in loading.items()
            if name not in OF_LOADING and value is not None
        }
    if args.save_strategy == "best":
        given["save_strategy"] = "no"
    # A script may count on TRL's checkpoints, where Cohort would keep two and go by the clock.
    if args.save_strategy == "steps":
        given["save_steps"] = args.save_steps
    if args.save_strategy in ("steps", "epoch"):
        given["save_total_limit"] = args.save_total_limit or MOST_CHECKPOINTS
    if args.eval_strategy == "steps":
        given["eval_steps"] = args.eval_steps or args.logging_steps
    return {name: value for name, value in given.items() if value != {}}


def as_dict(option: Any) -> dict[str, Any]:
    """Of an option that is a dict or unset."""
    return dict(option or {})


def refuse(**arguments: Any) -> None:
    """For the arguments of a trainer that need PyTorch to do the training."""
    given = [name for name, value in arguments.items() if value is not None and value != (None, None)]
    if given:
        raise Error(f"Cohort trains without PyTorch, so it cannot use {' or '.join(given)}; leave that out")
