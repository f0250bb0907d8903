"""Follows a run's events, and does what transformers' loop would: logs, callbacks, and the best model."""

import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cohort._binary import Error
from cohort._caller import Event
from cohort._earlier_run import TRAINER_STATE
from cohort.trl import _checkpoints, _logs
from cohort.trl._callbacks import TrainerControl, TrainerState

if TYPE_CHECKING:
    from cohort.trl._trainer import Trainer


class Course:
    def __init__(self, trainer: "Trainer", earlier_state: dict[str, Any]) -> None:
        self.trainer = trainer
        self.args = trainer.args
        self.earlier_state = earlier_state
        self.has_begun = False
        self.folder = Path()
        # TRL's step is one update, and the trainer's is one batch.
        self.updates_per_step = 1
        self.steps_per_epoch = 1
        self.step = 0
        self.unlogged: list[_logs.Figures] = []
        self.losses: list[float] = []
        self.is_in_epoch = False
        self.has_new_best = False

    def __call__(self, event: Event) -> Any:
        return getattr(self, f"on_{event.pop('event')}")(**event)

    @property
    def state(self) -> TrainerState:
        return self.trainer.state

    @property
    def control(self) -> TrainerControl:
        return self.trainer.control

    def on_begin(
        self, folder: str, step: int, steps: int, steps_per_epoch: int, updates_per_step: int
    ) -> Any:
        self.has_begun = True
        self.folder = Path(folder)
        self.updates_per_step = updates_per_step
        self.steps_per_epoch = steps_per_epoch
        self.trainer.control = TrainerControl()
        self.trainer.state = state = TrainerState(**self.earlier_state)
        self.move_to(step)
        state.log_history = [line for line in state.log_history if line["step"] <= state.global_step]
        if not (self.folder / "best").is_dir():
            state.best_metric = state.best_global_step = state.best_model_checkpoint = None
        state.max_steps = steps * updates_per_step
        state.num_train_epochs = math.ceil(steps / steps_per_epoch)
        state.logging_steps = in_updates(self.args.logging_steps, state.max_steps)
        state.eval_steps = in_updates(self.args.eval_steps or self.args.logging_steps, state.max_steps)
        state.save_steps = in_updates(self.args.save_steps, state.max_steps)
        self.save_state()
        self.trainer._tell("on_train_begin")
        self.control.should_evaluate |= self.args.eval_on_start
        return {"asks_for_evaluations": True, "how_to_resume": "trainer.train(resume_from_checkpoint=True)"}

    def move_to(self, step: int) -> None:
        self.step = step
        self.state.global_step = step * self.updates_per_step
        self.state.epoch = step / self.steps_per_epoch

    def on_step(self, metrics: dict[str, Any], samples: list[dict[str, Any]]) -> None:
        self.trainer._end_batch()
        logs_before = self.state.global_step // max(self.state.logging_steps, 1)
        self.move_to(metrics["step"])
        figures = _logs.figures(metrics, samples)
        if samples:
            self.state.num_input_tokens_seen += sum(sample["tokens"] or 0 for sample in samples)
            figures["num_tokens"] = self.state.num_input_tokens_seen
        # A step in which no row has a gradient takes no update. TRL's would have this loss.
        self.unlogged.append({"loss": 0.0, **figures})
        self.losses.append(self.unlogged[-1]["loss"])

        strategy = self.args.logging_strategy
        is_due = (
            strategy == "steps" and self.state.global_step // max(self.state.logging_steps, 1) > logs_before
        )
        self.control.should_log |= is_due or (self.step == 1 and self.args.logging_first_step)
        is_last = self.state.global_step >= self.state.max_steps
        self.control.should_evaluate |= is_last and self.args.eval_strategy != "no"
        self.trainer._tell("on_step_end")
        self.log_if_asked()
        if is_last or self.step % self.steps_per_epoch == 0:
            self.end_epoch()

    def end_epoch(self) -> None:
        if self.is_in_epoch:
            self.is_in_epoch = False
            self.control.should_log |= self.args.logging_strategy == "epoch"
            self.trainer._tell("on_epoch_end")
            self.log_if_asked()

    def log_if_asked(self) -> None:
        if self.control.should_log and self.unlogged:
            steps, self.unlogged = self.unlogged, []
            self.trainer.log(_logs.summarise(steps))
        self.control.should_log = False

    def on_evaluation(self, metrics: dict[str, Any], samples: list[dict[str, Any]]) -> None:
        self.trainer._end_batch()
        figures = self.trainer._record_evaluation(metrics, samples, "eval", self.trainer.eval_dataset)
        if (name := self.args.metric_for_best_model) is None:
            return
        name = name if name.startswith("eval_") else f"eval_{name}"
        if name not in figures:
            raise Error(f"metric_for_best_model is {name}, which is not among: {', '.join(figures)}")
        sign = 1 if self.args.greater_is_better else -1
        if self.state.best_metric is None or sign * figures[name] > sign * self.state.best_metric:
            self.state.best_metric = figures[name]
            self.state.best_global_step = self.state.global_step
            self.has_new_best = self.args.load_best_model_at_end or self.args.save_strategy == "best"

    def on_pause(self, is_last: bool) -> str:
        """Gives one wish at a time, since a callback that hears of its fulfilment may have another."""
        control = self.control
        if control.should_epoch_stop:
            raise Error(
                "Cohort cannot skip the rest of an epoch; set should_training_stop, not should_epoch_stop"
            )
        if control.should_evaluate:
            control.should_evaluate = False
            if self.trainer.eval_dataset is None:
                raise Error("an evaluation was asked for, but the trainer has no eval_dataset")
            return "evaluate"
        if self.has_new_best:
            self.has_new_best = False
            self.state.best_model_checkpoint = str(self.folder / "best")
            # Or a resumed run would not know how good that model is.
            control.should_save = True
            return "keep_best"
        if control.should_save:
            control.should_save = False
            self.save_state()
            return "save"
        if control.should_training_stop or is_last:
            self.end_epoch()
            return "stop"
        if not self.is_in_epoch:
            self.is_in_epoch = True
            self.trainer._tell("on_epoch_begin")
        self.trainer._tell("on_step_begin")
        return "go_on"

    def on_checkpoint(self, step: int) -> None:
        self.move_to(step)
        _checkpoints.link(self.folder, step, self.state.global_step)
        self.save_state()
        self.trainer._tell("on_save")

    def save_state(self) -> None:
        self.state.save_to_json(self.folder / TRAINER_STATE)


def in_updates(interval: float, max_steps: int) -> int:
    """Below 1, an interval is a share of the run."""
    return math.ceil(interval * max_steps if interval < 1 else interval)


def stored_state(run: Path) -> dict[str, Any]:
    path = run / TRAINER_STATE
    return dict(json.loads(path.read_bytes())) if path.is_file() else {}
