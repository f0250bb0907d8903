"""transformers' callbacks, and the state and the control that they are given."""

import dataclasses
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from cohort._binary import Error

# These fall inside a step, which the trainer takes in a process of its own.
LACKING_HOOKS = ("on_substep_end", "on_pre_optimizer_step", "on_optimizer_step", "on_prediction_step")
ONLY_IN_THE_TRAINER = ("optimizer", "lr_scheduler", "train_dataloader", "eval_dataloader")
# They only steer transformers' loop, or draw its progress.
OF_TRANSFORMERS_LOOP = ("DefaultFlowCallback", "ProgressCallback", "NotebookProgressCallback")


@dataclass
class TrainerState:
    epoch: float = 0
    global_step: int = 0
    max_steps: int = 0
    logging_steps: int = 0
    eval_steps: int = 0
    save_steps: int = 0
    num_train_epochs: int = 0
    num_input_tokens_seen: int = 0
    log_history: list[dict[str, Any]] = field(default_factory=list)
    best_metric: float | None = None
    best_global_step: int | None = None
    best_model_checkpoint: str | None = None
    is_local_process_zero: bool = True
    is_world_process_zero: bool = True
    is_hyper_param_search: bool = False

    def save_to_json(self, json_path: str | Path) -> None:
        Path(json_path).write_text(json.dumps(dataclasses.asdict(self), indent=2) + "\n", encoding="utf-8")


@dataclass
class TrainerControl:
    should_training_stop: bool = False
    should_epoch_stop: bool = False
    should_save: bool = False
    should_evaluate: bool = False
    should_log: bool = False


class Deferred:
    """Every hook is offered the model and more, but few use them. This gets the object when one does."""

    def __init__(self, get: Callable[[], Any]) -> None:
        self._get = get

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._get(), name)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._get()(*arguments, **keywords)


def elsewhere(name: str) -> NoReturn:
    raise Error(
        f"the {name} is in Cohort's process while it trains, and cannot be used from here. In a callback, "
        "set control.should_save or control.should_evaluate; or use trainer.model after training"
    )


def accept(callback: Any) -> Any:
    """An instance, for a class too."""
    callback = callback() if isinstance(callback, type) else callback
    for kind in type(callback).__mro__:
        lacking = [hook for hook in LACKING_HOOKS if hook in vars(kind)]
        if lacking and kind.__name__ not in ("TrainerCallback", *OF_TRANSFORMERS_LOOP):
            raise Error(
                f"{type(callback).__name__} has {lacking[0]}, which Cohort never calls; use on_step_end"
            )
    return callback
