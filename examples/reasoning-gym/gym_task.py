"""Tasks from Reasoning Gym. Run this file to write the data; `score` is the reward."""

import json
from pathlib import Path
from typing import Any

import reasoning_gym

# By the name of each generator, its options.
GENERATORS: dict[str, dict[str, int]] = {
    "chain_sum": {"max_terms": 3, "max_digits": 1},
    "spell_backward": {"max_word_len": 4},
}


def score(completions: list[str], answer: list[str], metadata: list[dict[str, Any]], **_: Any) -> list[float]:
    """Each generator has a check of its own, which may give partial credit."""
    rewards = []
    for completion, gold, facts in zip(completions, answer, metadata, strict=True):
        check = reasoning_gym.get_score_answer_fn(facts["source_dataset"])
        rewards.append(check(completion.strip(), {"answer": gold, "metadata": facts}))
    return rewards


if __name__ == "__main__":
    with Path(__file__).with_name("tasks.jsonl").open("w") as file:
        for name, options in GENERATORS.items():
            for entry in reasoning_gym.create_dataset(name, size=500, seed=0, **options):
                print(json.dumps(entry), file=file)
