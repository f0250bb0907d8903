"""`SFTTrainer`."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from cohort._binary import Error
from cohort._inputs import Row
from cohort.trl._config import SFTConfig
from cohort.trl._options import refuse
from cohort.trl._rows import rows_to_use
from cohort.trl._trainer import Trainer

# Those that TRL reads. Cohort would find a meaning in others too, such as `system` or `choices`.
COLUMNS = ("messages", "conversations", "prompt", "completion", "tools", "chat_template_kwargs")
# For how much of a stream to read. With still shorter rows, the run goes through them a second time.
TOKENS_IN_SHORT_ROW = 16


class SFTTrainer(Trainer):
    """Takes the arguments of TRL's `SFTTrainer`."""

    _config = SFTConfig
    _dialect = "trl_sft"
    args: SFTConfig

    def __init__(
        self,
        model: Any,
        args: Any = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        compute_loss_func: Any = None,
        compute_metrics: Any = None,
        callbacks: Iterable[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        optimizer_cls_and_kwargs: Any = None,
        preprocess_logits_for_metrics: Any = None,
        quantization_config: Any = None,
        peft_config: Any = None,
        formatting_func: Callable[[Any], str] | None = None,
    ) -> None:
        refuse(
            data_collator=data_collator,
            compute_loss_func=compute_loss_func,
            compute_metrics=compute_metrics,
            optimizers=optimizers,
            optimizer_cls_and_kwargs=optimizer_cls_and_kwargs,
            preprocess_logits_for_metrics=preprocess_logits_for_metrics,
        )
        if train_dataset is None:
            raise Error("train_dataset is required")
        self._formatting_func = formatting_func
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
        self._finish_setup()

    def _task(self) -> dict[str, Any]:
        return {}

    def _rows(self, dataset: Any, name: str, is_for_training: bool) -> Iterator[Row]:
        args = self.args
        text = args.dataset_text_field
        per_pack = max((args.max_length or 0) // TOKENS_IN_SHORT_ROW, 1) if args.packing else 1
        most = args.max_steps * args.per_device_train_batch_size * args.gradient_accumulation_steps * per_pack
        for row in rows_to_use(dataset, name, most * self._devices() if is_for_training else None):
            if "input_ids" in row:
                raise Error(
                    "the data set has input_ids, but Cohort tokenises for itself; give messages or text"
                )
            has_own_form = (
                "messages" in row or "conversations" in row or {"prompt", "completion"} <= row.keys()
            )
            if self._formatting_func is not None and has_own_form:
                # TRL would train on those columns, and throw the text away.
                raise Error(
                    "formatting_func has no effect on rows with messages, or with prompt and completion. "
                    "Leave it out, or put its text into a column `text` and remove those"
                )
            if self._formatting_func is None:
                yield {column: row[column] for column in (*COLUMNS, text) if column in row}
            elif isinstance(formatted := self._formatting_func(row), str):
                yield {text: formatted}
            else:
                raise Error(f"formatting_func must give one row's text, not {type(formatted).__name__}")
