"""Marti's three roles in the laboratory, and examples that teach them to the tiny model.

The model has no words for instructions, so it tells its role by the number of colons in its prompt. The
draft is the generator's last attempt. The verifier says 1 of a right draft and 0 of a wrong one. The refiner
then repeats the draft, or makes new attempts.
"""

from collections.abc import Iterator
from pathlib import Path

from measure import read_lines

VERIFIER = "{puzzle} {draft} :"
REFINER = "{puzzle} {draft} : {verdict} :"
QUOTES = {
    "puzzle": "{{ prompt }}",
    "draft": "{{ generator | split(';') | last | trim }}",
    "verdict": "{{ verifier }}",
}
ROLES = [
    {"name": "generator", "prompt": "{{ prompt }}"},
    {"name": "verifier", "prompt": VERIFIER.format(**QUOTES)},
    {"name": "refiner", "prompt": REFINER.format(**QUOTES)},
]


def review(puzzle: str, reply: str, is_right: bool, new_attempts: str) -> Iterator[dict[str, str]]:
    draft = reply.split(";")[-1].strip()
    words = {"puzzle": puzzle, "draft": draft, "verdict": str(int(is_right))}
    yield {"prompt": VERIFIER.format(**words), "completion": words["verdict"]}
    yield {"prompt": REFINER.format(**words), "completion": draft if is_right else new_attempts}


def example_turns(sampled: str, worked: str) -> Iterator[dict[str, str]]:
    """`sampled` has a model's checked replies. `worked` has the same puzzles, with attempts that end well."""
    for sample, example in zip(read_lines(Path(sampled)), read_lines(Path(worked)), strict=True):
        puzzle = example["prompt"]
        attempts = example["answer"]
        yield {"prompt": puzzle, "completion": attempts}
        yield from review(puzzle, sample["text"], sample["correct"], attempts)
        yield from review(puzzle, attempts, True, attempts)
