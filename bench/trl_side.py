"""Train one workload with TRL, in the fastest settings found. measure.py starts this."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import scoring
import torch
from datasets import Dataset, load_dataset
from transformers import PreTrainedTokenizerFast, TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from workloads import GSM8K_ON_THE_HUB, QUICKSTART, WORKLOADS, Workload

LINEAR_LAYERS = r".*\.(self_attn|linear_attn|mlp)\.\w*proj\w*"


class Stopwatch(TrainerCallback):  # type: ignore[misc]
    """A step here covers sampling, rewards and the update, as `seconds` does in Cohort's metrics."""

    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.began = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.seconds.append(time.perf_counter() - self.began)


def tasks(workload: Workload, data: str) -> Any:
    if data == GSM8K_ON_THE_HUB:
        name, subset, split = data.split(":")
        rows = load_dataset(name, subset, split=split)
    else:
        rows = map(json.loads, Path(data).read_text().splitlines())
    system = [{"role": "system", "content": workload.system_prompt}] if workload.system_prompt else []
    return Dataset.from_list(
        [
            {"prompt": [*system, {"role": "user", "content": row["question"]}], "answer": row["answer"]}
            for row in rows
        ]
    )


def cpu_has_bf16() -> bool:
    """Without instructions for it, PyTorch emulates bf16 and is quicker in f32."""
    return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "bf16"))


def config(workload: Workload, steps: int, folder: Path, seed: int = 0, in_f32: bool = False) -> Any:
    # Weights kept in bf16 are quicker but lose small updates, so the workload that has to learn keeps f32.
    weights = "float32" if workload == QUICKSTART else "bfloat16"
    on_cpu = workload.device == "cpu"
    micro_batch = 2 if on_cpu and workload != QUICKSTART else 16
    has_bf16 = not in_f32 and (not on_cpu or cpu_has_bf16())
    return GRPOConfig(
        num_generations=workload.group_size,
        max_completion_length=workload.max_tokens,
        learning_rate=workload.lr,
        lr_scheduler_type="constant",
        shuffle_dataset=False,
        max_steps=steps,
        seed=seed,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=workload.prompts * workload.group_size // micro_batch,
        model_init_kwargs={"dtype": weights if has_bf16 else "float32"},
        bf16=has_bf16,
        gradient_checkpointing=False,
        use_cpu=on_cpu,
        output_dir=str(folder),
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )


def adapter(workload: Workload) -> Any:
    if workload.lora_rank is None:
        return None
    from peft import LoraConfig

    # Named one by one, since for "all-linear" PEFT would adapt the routed experts too.
    return LoraConfig(r=workload.lora_rank, lora_alpha=2 * workload.lora_rank, target_modules=LINEAR_LAYERS)


def trainer(workload: Workload, model: str, data: str, settings: Any, stopwatch: Stopwatch) -> Any:
    return GRPOTrainer(
        model=model,
        peft_config=adapter(workload),
        # AutoTokenizer would go by the model's family, and rebuild a made-up tokenizer as that family's.
        processing_class=PreTrainedTokenizerFast.from_pretrained(model, padding_side="left"),
        reward_funcs=getattr(scoring, workload.reward),
        args=settings,
        train_dataset=tasks(workload, data),
        callbacks=[stopwatch],
    )


def main(name: str, model: str, data: str, steps: str, metrics: str) -> None:
    workload, stopwatch = WORKLOADS[name], Stopwatch()
    trainer(workload, model, data, config(workload, int(steps), Path(metrics).parent), stopwatch).train()
    lines = (json.dumps({"seconds": seconds, "trained_share": 1}) for seconds in stopwatch.seconds)
    Path(metrics).write_text("\n".join(lines))


if __name__ == "__main__":
    main(*sys.argv[1:])
