"""`GRPOTrainer`."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import Any

from cohort._binary import Error
from cohort._inputs import Row
from cohort._settings import name_of, on_own_thread, register
from cohort.trl._config import GRPOConfig
from cohort.trl._options import refuse
from cohort.trl._rewards import Keywords, Panel, rewards_of
from cohort.trl._rows import rows_to_use
from cohort.trl._tools import Environments
from cohort.trl._trainer import Trainer

# TRL waits for a reward or a tool however long it takes.
LONGEST_WAIT = 1_000_000
# Each takes one of the 1,024 files that a process may usually have open.
MOST_WORKERS = 256
NO_COLUMNS = ("prompt", "completion", "completion_ids")


class GRPOTrainer(Trainer):
    """Takes the arguments of TRL's `GRPOTrainer`."""

    _config = GRPOConfig
    _dialect = "trl"
    args: GRPOConfig

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        callbacks: Iterable[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        quantization_config: Any = None,
        peft_config: Any = None,
        tools: Sequence[Callable[..., Any]] | None = None,
        rollout_func: Any = None,
        environment_factory: Any = None,
    ) -> None:
        refuse(optimizers=optimizers, rollout_func=rollout_func)
        super().__init__(
            model,
            args,
            train_dataset,
            eval_dataset,
            processing_class,
            callbacks,
            peft_config,
            quantization_config,
        )
        # The trainer gets each row's prompt and a key. The other values need not fit into JSON.
        self._tables: dict[str, Any] = {}
        self._tools = [
            register(self._caller, name_of(tool), on_own_thread(tool, self._caller)) for tool in tools or []
        ]
        rewards = rewards_of(reward_funcs, reward_processing_classes, self.args)
        self._environments = None
        if environment_factory is not None:
            self._environments = Environments(environment_factory, self._caller, self._row_at)
            stand_in = next(iter(self._environments.stand_ins.values()))
            self._tools.append(register(self._caller, stand_in.__name__, stand_in))
            rewards += self._environments.rewards()
        if not rewards:
            raise Error("there is no reward; give reward_funcs, or an environment that has get_reward")
        self._panel = Panel(rewards, self._caller, self._as_trl_passes)
        if train_dataset is None:
            self.train_dataset = self._rows_without_data()
        self._check_batch()
        self._check_best_metric()
        self._finish_setup()

    def _rows_without_data(self) -> list[Row]:
        if self._environments is None or self.args.max_steps <= 0:
            raise Error("train_dataset is required, unless there are an environment_factory and max_steps")
        return [{"prompt": [{"role": "user", "content": ""}]}] * (self._batch() // self.args.num_generations)

    def _batch(self) -> int:
        """In completions."""
        args = self.args
        micro_batches = args.steps_per_generation or args.gradient_accumulation_steps
        return (
            args.generation_batch_size or args.per_device_train_batch_size * self._devices() * micro_batches
        )

    def _check_batch(self) -> None:
        group = self.args.num_generations
        if group < 2 or self._batch() % group:
            raise Error(
                f"num_generations={group} must be 2 or more, and divide a batch's {self._batch()} completions"
            )

    def _check_best_metric(self) -> None:
        if str(self.args.metric_for_best_model).endswith("loss"):
            raise Error(
                "Cohort's evaluations of RL have no loss, which says nothing of a policy's quality. Give "
                'metric_for_best_model="reward"'
            )

    def _task(self) -> dict[str, Any]:
        task = {
            "reward": self._panel.setting,
            "reward_timeout": LONGEST_WAIT,
            "reward_retries": 0,
            "data.chat": False,
            "eval.samples": self.args.num_generations_eval or self.args.num_generations,
            "eval.temperature": self.args.temperature,
        }
        if not self._tools:
            return task
        # TRL plays all the episodes of a batch at once. A worker is only a thread here.
        workers = min(self._batch(), MOST_WORKERS)
        return {**task, "workflow": {"tools": self._tools, "timeout": LONGEST_WAIT, "workers": workers}}

    def _rows(self, dataset: Any, name: str, is_for_training: bool) -> Iterator[Row]:
        steps = self.args.max_steps / self.args.num_iterations
        most = math.ceil(steps) * self._batch() // self.args.num_generations
        can_be_indexed = hasattr(dataset, "features") and isinstance(dataset, Sized)
        table = f"{'train' if is_for_training else 'test'} {name}"
        self._tables[table] = dataset if can_be_indexed else []
        for number, row in enumerate(rows_to_use(dataset, name, most if is_for_training else None)):
            if not can_be_indexed:
                self._tables[table].append(row)
            if "prompt" not in row and self._environments is None:
                raise Error(f"the data set needs a column `prompt`; it has {', '.join(row)}")
            yield {"prompt": row.get("prompt", [{"role": "user", "content": ""}]), "row": f"{table} {number}"}

    def _row_at(self, key: str) -> Row:
        table, _, number = key.rpartition(" ")
        row: Row = self._tables[table][int(number)]
        return row

    def _as_trl_passes(self, offered: Keywords) -> Keywords:
        rows = [self._row_at(key) for key in offered["row"]]
        names = [
            name for name in dict.fromkeys(name for row in rows for name in row) if name not in NO_COLUMNS
        ]
        keywords: Keywords = {name: [row.get(name) for row in rows] for name in names}
        # Cohort's own kind of text would read as a conversation too.
        for name in ("prompts", "completions"):
            keywords[name] = [str(one) if isinstance(one, str) else one for one in offered[name]]
        keywords |= {name: offered[name] for name in ("completion_ids", "log_extra", "log_metric")}
        if self._environments is not None:
            keywords["environments"] = [self._environments.lent[one.place] for one in offered["environments"]]
        return {**keywords, "trainer_state": self.state}

    def _end_batch(self) -> None:
        self._panel.unclaimed.clear()
        if self._environments is not None:
            self._environments.take_back()
