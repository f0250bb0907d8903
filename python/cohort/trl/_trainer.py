"""What `GRPOTrainer` and `SFTTrainer` share: the methods of transformers' `Trainer` that scripts call."""

import contextlib
import functools
import json
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from cohort._binary import Error
from cohort._caller import Caller
from cohort._display import Display, Silence, make_display
from cohort._earlier_run import TRAINER_STATE, room_in
from cohort._inputs import Inputs, Row
from cohort._run import parse_lines, read_lines
from cohort._settings import words
from cohort.trl import _checkpoints, _logs, _quantization
from cohort.trl._callbacks import (
    OF_TRANSFORMERS_LOOP,
    ONLY_IN_THE_TRAINER,
    Deferred,
    TrainerControl,
    TrainerState,
    accept,
    elsewhere,
)
from cohort.trl._config import TrainingConfig
from cohort.trl._course import Course, stored_state
from cohort.trl._one_process import Accelerator
from cohort.trl._options import adopt, as_dict, options
from cohort.trl._overrides import refuse_overrides
from cohort.trl._policy import Policy, is_loaded_for_its_adapter
from cohort.trl._rows import check_rows, named_test_sets


class TrainOutput(NamedTuple):
    global_step: int
    training_loss: float
    metrics: dict[str, float]


class Trainer:
    _config: ClassVar[type[TrainingConfig]]
    _dialect: ClassVar[str]
    accelerator = Accelerator()

    def __init__(
        self,
        model: Any,
        args: Any,
        train_dataset: Any,
        eval_dataset: Any,
        processing_class: Any,
        callbacks: Iterable[Any] | None,
        peft_config: Any,
        quantization_config: Any,
    ) -> None:
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise Error('use no launcher. For N GPUs, give the config cohort_settings={"num_processes": N}')
        self.args = adopt(self._config(self._usual_output(model)) if args is None else args, self._config)
        refuse_overrides(self, evaluates_in_the_loop=False)
        seed_generators(self.args.seed)
        self.train_dataset = train_dataset
        self.eval_dataset = eval_dataset
        self.state = TrainerState()
        self.control = TrainerControl()
        self._callbacks = [accept(callback) for callback in callbacks or []]
        if is_loaded_for_its_adapter(model, peft_config):
            check_rows(train_dataset, eval_dataset)
        loading = as_dict(self.args.model_init_kwargs)
        is_named = isinstance(model, str | os.PathLike)
        has_4_bit_base = peft_config is not None and as_dict(self.args.cohort_settings).get("quantize")
        if has_4_bit_base and is_named and quantization_config is None:
            loading.setdefault(_quantization.KEY, _quantization.AS_HELD)
        self._quantization = _quantization.take(loading, quantization_config, is_named)
        self._policy = Policy(model, processing_class, peft_config, loading)
        self._caller = Caller()
        self._is_training = False

    @property
    def model(self) -> Any:
        """As an object of transformers or PEFT, with the weights that training has left."""
        return elsewhere("model") if self._is_training else self._policy.load()

    @property
    def processing_class(self) -> Any:
        return self._policy.load_tokenizer()

    def train(self, resume_from_checkpoint: str | os.PathLike[str] | bool | None = None) -> TrainOutput:
        started = time.monotonic()
        refuse_overrides(self, evaluates_in_the_loop=self.args.eval_strategy != "no")
        if self.args.eval_strategy != "no" and self.eval_dataset is None:
            raise Error("eval_strategy is set, but the trainer has no eval_dataset")
        folder = self._folder()
        display = make_display()
        inputs = Inputs(folder)
        settings = {**self._settings(), **self._data(inputs, self.train_dataset, self.eval_dataset)}
        origin = _checkpoints.origin(folder, resume_from_checkpoint) if resume_from_checkpoint else None
        resumes = bool(resume_from_checkpoint) and origin is None
        earlier_run = folder if origin is None else _checkpoints.run_of(origin.path)
        earlier_state = stored_state(earlier_run) if resume_from_checkpoint else {}
        if origin is not None:
            settings["from"] = origin
        elif not resumes:
            settings |= self._policy.settings(inputs)
        course = Course(self, earlier_state)
        with contextlib.nullcontext() if resumes else room_in(folder, display, is_for_trl=True):
            self._follow(course, [*([f"--resume={folder}"] if resumes else []), *words(settings)], display)

        seconds = time.monotonic() - started
        loss = statistics.fmean(course.losses or [0])
        updates = len(course.losses) * course.updates_per_step
        per_update = (
            self.args.per_device_train_batch_size * self.args.gradient_accumulation_steps * self._devices()
        )
        metrics = {
            "train_runtime": seconds,
            "train_samples_per_second": updates * per_update / seconds,
            "train_steps_per_second": updates / seconds,
            "train_loss": loss,
        }
        self.log(metrics)
        course.save_state()
        self._tell("on_train_end")
        display.say(f"Report: {folder / 'report.html'}")
        display.show_report(folder)
        return TrainOutput(self.state.global_step, loss, metrics)

    def _follow(self, course: Course, arguments: list[str], display: Display) -> None:
        """However the run ends, the model then is the one that it saved, as under TRL."""
        self._is_training = True
        is_complete = False
        try:
            with self._policy.out_of_use():
                self._caller.run(["train", *arguments], display, course)
            is_complete = True
        finally:
            self._is_training = False
            self._end_batch()
            wants_best = is_complete and self.args.load_best_model_at_end and self.state.best_model_checkpoint
            model = course.folder / ("best" if wants_best else "model")
            adapter = model / "adapter" if wants_best else course.folder / "adapter"
            if course.has_begun and model.is_dir():
                self._policy.take_from(model, adapter)

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        if self._is_training:
            raise Error("to evaluate during training, set control.should_evaluate in a callback")
        if isinstance(eval_dataset, str):
            eval_dataset = self.eval_dataset[eval_dataset]
        eval_dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        if eval_dataset is None:
            raise Error("there is nothing to evaluate on; give an eval_dataset")
        with tempfile.TemporaryDirectory() as scratch:
            inputs = Inputs(Path(scratch))
            results = Path(scratch, "results.jsonl")
            settings = {**self._settings(), **self._policy.settings(inputs), "eval.results": results}
            settings |= self._data(inputs, None, eval_dataset)
            try:
                printed = self._caller.run(["eval", "--json", *words(settings)], Warnings(make_display()))
            finally:
                self._end_batch()
            samples = read_lines(results)
        return self._record_evaluation(parse_lines(printed)[0], samples, metric_key_prefix, eval_dataset)

    def save_model(self, output_dir: str | os.PathLike[str] | None = None) -> None:
        """Writes the model, or under PEFT the adapter, with its tokenizer."""
        if self._is_training:
            raise Error("to save during training, set control.should_save in a callback")
        self._policy.save(self._folder() if output_dir is None else Path(output_dir))

    def push_to_hub(self, *_: Any, **__: Any) -> None:
        """Saves the model, and uploads nothing."""
        self.save_model()
        make_display().say(f"note: nothing is pushed to the hub. To do so: hf upload NAME {self._folder()}")

    def add_callback(self, callback: Any) -> None:
        self._callbacks.append(accept(callback))

    def remove_callback(self, callback: Any) -> None:
        self._callbacks = [one for one in self._callbacks if callback not in (one, type(one))]

    def is_world_process_zero(self) -> bool:
        return True

    def create_model_card(self, *_: Any, **__: Any) -> None:
        make_display().say("note: no model card is written")

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        logs["epoch"] = self.state.epoch
        self.state.log_history.append({**logs, "step": self.state.global_step})
        self._tell("on_log", logs=logs)

    def log_metrics(self, split: str, metrics: Mapping[str, float]) -> None:
        print(
            f"{split} metrics:", *(f"  {name} = {value}" for name, value in sorted(metrics.items())), sep="\n"
        )

    def save_metrics(self, split: str, metrics: Mapping[str, float]) -> None:
        self._folder().mkdir(parents=True, exist_ok=True)
        (self._folder() / f"{split}_results.json").write_text(json.dumps(metrics, indent=2) + "\n")

    def save_state(self) -> None:
        self._folder().mkdir(parents=True, exist_ok=True)
        self.state.save_to_json(self._folder() / TRAINER_STATE)

    def _usual_output(self, model: Any) -> str:
        name = os.fspath(model) if isinstance(model, str | os.PathLike) else model.config.name_or_path
        return f"{Path(name).name}-{self._config.__name__.removesuffix('Config')}"

    def _folder(self) -> Path:
        return Path(str(self.args.output_dir)).expanduser()

    def _devices(self) -> int:
        return int(as_dict(self.args.cohort_settings).get("num_processes", 1))

    def _finish_setup(self) -> None:
        """Has the trainer refuse what it lacks now, where TRL's constructor would refuse a mistake."""
        adapter = self._policy.new_adapter()
        settings = {**self._settings(), **adapter, "model": "unread", "data.train": "builtin:arithmetic"}
        self._caller.run(["train", "--dry-run", *words(settings)], Silence())
        self._tell("on_init_end")

    def _settings(self) -> dict[str, Any]:
        """All but the model and the data."""
        own = {
            "dialect": self._dialect,
            **options(self.args, self._config),
            **self._quantization,
            **self._task(),
        }
        return {**own, **as_dict(self.args.cohort_settings)}

    def _data(self, inputs: Inputs, train: Any, test: Any) -> dict[str, Any]:
        settings: dict[str, Any] = {}
        if train is not None:
            settings["data.train"] = inputs.store_rows(
                "train", self._rows(train, "train", is_for_training=True)
            )
        if test is not None:
            settings["data.test"] = [
                inputs.store_rows(name, self._rows(rows, name, is_for_training=False))
                for name, rows in named_test_sets(test).items()
            ]
        return settings

    def _record_evaluation(
        self, report: Mapping[str, Any], samples: Sequence[Mapping[str, Any]], prefix: str, data: Any
    ) -> dict[str, float]:
        """As under TRL, each of several data sets is logged by itself, with its name after the prefix."""
        metrics: dict[str, float] = {}
        for name in list(data) if isinstance(data, Mapping) else [None]:
            own = [sample for sample in samples if sample.get("set", name) == name]
            figures = _logs.figures(report.get("sets", {}).get(name, report), own)
            start = prefix if name is None else f"{prefix}_{name}"
            logs = {f"{start}_{figure}": value for figure, value in figures.items()}
            self.log(logs)
            self._tell("on_evaluate", metrics=logs)
            metrics |= logs
        return metrics

    def _tell(self, hook: str, **more: Any) -> None:
        offered = {name: Deferred(functools.partial(elsewhere, name)) for name in ONLY_IN_THE_TRAINER}
        offered["model"] = Deferred(lambda: self.model)
        offered["processing_class"] = self._policy.tokenizer or Deferred(lambda: self.processing_class)
        if self._policy.loaded is not None and not self._is_training:
            offered["model"] = self._policy.loaded
        for callback in self._callbacks:
            if hasattr(callback, hook) and type(callback).__name__ not in OF_TRANSFORMERS_LOOP:
                control = getattr(callback, hook)(self.args, self.state, self.control, **offered, **more)
                self.control = control or self.control

    def _task(self) -> dict[str, Any]:
        """The settings for how its rows are read and judged."""
        raise NotImplementedError

    def _rows(self, dataset: Any, name: str, is_for_training: bool) -> Iterable[Row]:
        raise NotImplementedError

    def _end_batch(self) -> None:
        """All the episodes that had begun have been judged."""


class Warnings(Display):
    """Leaves out the notes on the options, which training has shown or will show."""

    def __init__(self, display: Display) -> None:
        self.display = display

    def say(self, line: str) -> None:
        if not line.startswith("note: "):
            self.display.say(line)


def seed_generators(seed: int) -> None:
    """As TRL's trainers do. A script's rewards, and a new adapter, may draw from them."""
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)
