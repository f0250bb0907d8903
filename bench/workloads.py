"""The workloads. Each trains with GRPO: temperature 1, no KL, one update a step."""

from dataclasses import dataclass, replace
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL_WITH_EXPERTS = "ibm-granite/granite-3.1-1b-a400m-instruct"
GSM8K_ON_THE_HUB = "openai/gsm8k:main:train"
ARITHMETIC = ROOT / "crates/cohort-tasks/data/arithmetic-train.jsonl"


@dataclass(frozen=True)
class Workload:
    name: str
    system_prompt: str | None
    prompts: int
    max_tokens: int
    lr: float
    # A function in scoring.py.
    reward: str
    # Cohort skips rows that carry no gradient, so where their share varies its mean needs many steps.
    steps: int
    group_size: int = 8
    device: str = "cpu"
    # With one, an adapter on all linear layers is trained in place of the weights.
    lora_rank: int | None = None

    def data(self, gsm8k: str) -> str:
        return str(ARITHMETIC) if self.name == QUICKSTART.name else gsm8k


QUICKSTART = Workload(
    "quickstart", "Answer briefly.", prompts=8, max_tokens=16, lr=1e-5, reward="last_number", steps=20
)
GSM8K = Workload("gsm8k", None, prompts=4, max_tokens=128, lr=1e-6, reward="last_number", steps=20)
DENSE = replace(GSM8K, name="dense", reward="dense", steps=5)
DENSE_LORA = replace(DENSE, name="dense-lora", lora_rank=16, steps=3)
LONG_ANSWERS = replace(DENSE, name="long", prompts=2, max_tokens=2000, steps=1)
LONG_PROMPTS = [
    replace(DENSE, name=f"long-prompt-{samples}", prompts=1, group_size=samples, max_tokens=16, steps=3)
    for samples in [2, 16]
]
WORKLOADS = {workload.name: workload for workload in [QUICKSTART, GSM8K, DENSE, DENSE_LORA, *LONG_PROMPTS]}
