"""Prints the tasks. So small a model needs to be shown how a call looks, so each begins with two."""

import json
import random
from typing import Any


def question(a: int, sign: str, b: int) -> dict[str, str]:
    return {"role": "user", "content": f"What is {a} {sign} {b}?"}


def example(a: int, sign: str, b: int, result: int) -> list[dict[str, Any]]:
    call = {"name": "calculate", "arguments": {"a": a, "sign": sign, "b": b}}
    return [
        question(a, sign, b),
        {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call}]},
        {"role": "tool", "content": str(result)},
        {"role": "assistant", "content": str(result)},
    ]


random.seed(0)
for _ in range(640):
    a, b = random.sample(range(11, 100), 2)
    prompt = [*example(12, "*", 7, 84), *example(31, "+", 5, 36), question(a, "*", b)]
    print(json.dumps({"prompt": prompt, "answer": a * b}))
