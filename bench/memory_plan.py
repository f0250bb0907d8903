"""Compare the memory plan with the measured peak, on one step of the dense workload."""

import argparse
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import hf_hub_download
from measure import HERE, common_options, run_cohort
from workloads import DENSE, MODEL


def main() -> None:
    parser = common_options(__doc__)
    parser.add_argument("--max-tokens", type=int, default=DENSE.max_tokens, help="default: %(default)s")
    parser.add_argument("--prompts", type=int, default=DENSE.prompts, help="default: %(default)s")
    options = parser.parse_args()
    workload = replace(DENSE, steps=1, max_tokens=options.max_tokens, prompts=options.prompts)
    print("| model | plan | peak | peak / plan |\n|---|---|---|---|")
    with TemporaryDirectory() as qwen:
        # Elsewhere, since a child's peak starts at the size of its parent.
        subprocess.run([sys.executable, HERE / "random_model.py", "Qwen2.5-1.5B", qwen], check=True)
        Path(qwen, "chat_template.jinja").unlink()
        for file in ["tokenizer.json", "tokenizer_config.json"]:
            hf_hub_download(MODEL, file, local_dir=qwen)
        for name, model, more in [
            ("SmolLM2-135M", MODEL, []),
            ("SmolLM2-360M", MODEL.replace("135", "360"), []),
            ("Qwen2.5-1.5B's shape, LoRA", qwen, ["lora.rank=16"]),
        ]:
            limit = f"data.limit={workload.prompts}"
            run = run_cohort(workload, argparse.Namespace(**vars(options) | {"model": model}), limit, *more)
            share = run.peak_gb / run.planned_gb
            print(f"| {name} | {run.planned_gb:.2f} GB | {run.peak_gb:.2f} GB | {share:.0%} |", flush=True)


if __name__ == "__main__":
    main()
