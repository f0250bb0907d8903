"""Train the quickstart with TRL, test it after every step, and stop at an accuracy.

time_to_goal.py starts this, as trl_learning.py SEED FOLDER GOAL
"""

import json
import sys
import time
from pathlib import Path
from statistics import fmean
from typing import Any

from scoring import last_number
from trl_side import Stopwatch, config, tasks, trainer
from workloads import ARITHMETIC, MODEL, QUICKSTART


class Examiner(Stopwatch):
    def __init__(self, goal: float) -> None:
        super().__init__()
        self.goal = goal
        self.tasks = tasks(QUICKSTART, str(ARITHMETIC.with_name("arithmetic-test.jsonl")))[:]
        self.tests: list[dict[str, float]] = []

    def on_step_end(
        self, _args: Any = None, _state: Any = None, control: Any = None, *_: Any, **parts: Any
    ) -> None:
        super().on_step_end()
        self.test(parts["model"], parts["processing_class"])
        if self.tests[-1]["eval_accuracy"] >= self.goal:
            control.should_training_stop = True

    def test(self, model: Any, tokenizer: Any) -> None:
        began = time.perf_counter()
        prompts = tokenizer.apply_chat_template(
            self.tasks["prompt"], add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        ids = model.generate(**prompts, max_new_tokens=QUICKSTART.max_tokens, do_sample=False, use_cache=True)
        texts = tokenizer.batch_decode(ids[:, prompts["input_ids"].shape[1] :], skip_special_tokens=True)
        accuracy = fmean(last_number([[{"content": text}] for text in texts], self.tasks["answer"]))
        self.tests.append(
            {
                "step": len(self.seconds),
                "eval_accuracy": accuracy,
                "test_seconds": time.perf_counter() - began,
            }
        )


def main(seed: int, folder: Path, goal: float) -> None:
    examiner = Examiner(goal)
    # Its steps are quicker in mixed precision, but it then needs several times as many to reach a goal.
    settings = config(QUICKSTART, QUICKSTART.steps, folder, seed, in_f32=True)
    # TRL's default is a mean over tokens, and `grpo` is one over rows.
    settings.loss_type = "grpo"
    trainer(QUICKSTART, MODEL, str(ARITHMETIC), settings, examiner).train()
    lines = [*examiner.tests, *({"seconds": seconds} for seconds in examiner.seconds)]
    (folder / "metrics.jsonl").write_text("\n".join(map(json.dumps, lines)))


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]), float(sys.argv[3]))
