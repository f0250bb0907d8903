"""Take supervised steps with TRL, in the fastest settings found. supervised.py starts this."""

import json
import sys
from pathlib import Path
from typing import Any

from datasets import Dataset
from measure import read_lines
from trl import SFTConfig, SFTTrainer
from trl_side import Stopwatch, cpu_has_bf16


def main(model: str, rows: str, metrics: str, precision: str, options: dict[str, Any]) -> None:
    """`precision` is f32, bf16, or mixed: bf16 arithmetic on f32 weights."""
    computes_in_bf16 = precision != "f32" and cpu_has_bf16()
    stopwatch = Stopwatch()
    settings = SFTConfig(
        **options,
        lr_scheduler_type="constant",
        train_sampling_strategy="sequential",
        max_length=None,
        model_init_kwargs={"dtype": "bfloat16" if computes_in_bf16 and precision == "bf16" else "float32"},
        bf16=computes_in_bf16,
        gradient_checkpointing=False,
        use_cpu=True,
        logging_steps=1,
        output_dir=str(Path(metrics).parent),
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    data = Dataset.from_list(read_lines(Path(rows)))
    trainer = SFTTrainer(model=model, args=settings, train_dataset=data, callbacks=[stopwatch])
    trainer.train()
    losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    steps = zip(stopwatch.seconds, losses, strict=True)
    Path(metrics).write_text(
        "\n".join(json.dumps({"seconds": seconds, "loss": loss}) for seconds, loss in steps)
    )


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
