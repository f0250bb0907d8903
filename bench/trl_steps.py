"""Train with TRL for the stage `trl` of gpu.py, which starts this.

usage: trl_steps.py WORKLOAD_AS_JSON MODEL generate|continuous_batching METRICS_FILE
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from trl_side import Stopwatch, config, trainer
from workloads import Workload

# In a block of transformers' cache. It also exceeds the length of any prompt here.
BLOCK_TOKENS = 256


class Recorder(Stopwatch):
    """Writes each step's line at once, as the process may be stopped."""

    def __init__(self, metrics: Path) -> None:
        super().__init__()
        self.metrics = metrics

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "completions/mean_length" in logs:
            line = {"seconds": self.seconds[-1], "completion_length": logs["completions/mean_length"]}
            with self.metrics.open("a") as file:
                print(json.dumps(line), file=file)


def main(workload: Workload, model: str, generation: str, metrics: Path) -> None:
    settings = config(workload, workload.steps, metrics.parent)
    settings.logging_steps = 1
    # cuDNN's attention builds a plan for each length, so for every decoded token, and TRL pads for its sake.
    torch.backends.cuda.enable_cudnn_sdp(False)
    settings.pad_to_multiple_of = None
    if generation == "continuous_batching":
        settings.use_transformers_continuous_batching = True
        # Room for all completions at once. Left alone, the cache would take half of the free memory.
        blocks = workload.prompts * workload.group_size * (workload.max_tokens // BLOCK_TOKENS + 2)
        settings.transformers_continuous_batching_config = {"num_blocks": blocks}
    trainer(workload, model, f"{model}/prompts.jsonl", settings, Recorder(metrics)).train()


if __name__ == "__main__":
    main(Workload(**json.loads(sys.argv[1])), sys.argv[2], sys.argv[3], Path(sys.argv[4]))
