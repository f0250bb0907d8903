"""Countdown as a long game with one reward: solve several puzzles, with one move in each turn.

The model sees `make 15 from 4 7 2 2 :`, replies `7 + 4`, and then sees `make 15 from 11 2 2 :`. If the last
number misses the target, the puzzle starts again, so states recur.
"""

import json
import operator
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

# The numbers that the model has tokens for.
NUMBERS = range(100)
OPERATIONS: dict[str, Callable[[int, int], int | Fraction]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": Fraction,
}


@dataclass(frozen=True)
class Position:
    target: int
    numbers: tuple[int, ...]

    @staticmethod
    def parse(prompt: str) -> "Position":
        target, *numbers = map(int, re.findall(r"\d+", prompt))
        return Position(target, tuple(numbers))

    def __str__(self) -> str:
        return f"make {self.target} from {' '.join(map(str, self.numbers))} :"

    def after(self, move: str) -> "Position | None":
        """`None` if the rules forbid the move."""
        parts = re.fullmatch(r"(\d+) ([-+*/]) (\d+)", move.strip())
        if parts is None:
            return None
        left = int(parts[1])
        right = int(parts[3])
        if Counter([left, right]) - Counter(self.numbers) or (parts[2] == "/" and right == 0):
            return None
        result = OPERATIONS[parts[2]](left, right)
        if result not in NUMBERS:
            return None
        unused = list(self.numbers)
        unused.remove(left)
        unused.remove(right)
        return Position(self.target, (int(result), *unused))


class Puzzles:
    def reset(self, task: dict[str, Any]) -> str:
        self.unsolved = [Position.parse(prompt) for prompt in task["puzzles"]]
        self.position = self.unsolved[0]
        return str(self.position)

    def step(self, reply: str) -> tuple[str, float, bool, dict[str, bool]]:
        position = self.position.after(reply)
        if position is None:
            return str(self.position), 0, False, {"invalid": True}
        if position.numbers == (position.target,):
            self.unsolved.pop(0)
        if not self.unsolved:
            return "", 1, True, {"success": True}
        self.position = position if len(position.numbers) > 1 else self.unsolved[0]
        return str(self.position), 0, False, {}


def read(puzzles: str) -> list[dict[str, str]]:
    return [json.loads(line) for line in Path(puzzles).read_text().splitlines()]


def games(puzzles: str, size: int) -> Iterator[dict[str, Any]]:
    prompts = [row["prompt"] for row in read(puzzles)]
    for end in range(size, len(prompts) + 1, size):
        yield {"puzzles": prompts[end - size : end]}


def example_moves(puzzles: str) -> Iterator[dict[str, Any]]:
    """An example for each step of each puzzle's solution."""
    for row in read(puzzles):
        position: Position | None = Position.parse(row["prompt"])
        for step in row["answer"].split(" , "):
            move = step.partition(" = ")[0]
            assert position is not None, f"the game forbids a step of {row['answer']}"
            yield {"prompt": str(position), "completion": move}
            position = position.after(move)
