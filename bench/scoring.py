"""The rewards of the benchmarks. They have TRL's signature, so both trainers call the same code."""

import asyncio
import re
from typing import Any

Completion = list[dict[str, str]]


def last_number(completions: list[Completion], answer: list[str], **_: Any) -> list[float]:
    """1 if the last whole number in the reply is the last one in the gold answer."""

    def last(text: str) -> list[str]:
        return re.findall(r"-?\d+", text.replace(",", ""))[-1:]

    pairs = zip(completions, answer, strict=True)
    return [float(last(reply[-1]["content"]) == last(gold)) for reply, gold in pairs]


def dense(completions: list[Completion], **_: Any) -> list[float]:
    """Arbitrary, but so varied that almost every row has an advantage and none can be skipped."""
    return [len(reply[-1]["content"]) % 7 / 6 for reply in completions]


async def slow_judge(completions: list[Completion], **_: Any) -> list[float]:
    """As `dense`, but it waits as a judge behind an API does."""
    await asyncio.sleep(0.5)
    return dense(completions)


def small_numbers(completions: list[Completion], **_: Any) -> list[float]:
    """The share of a reply's words that have one digit. Even a random model can learn it."""
    replies = (reply[-1]["content"].split() for reply in completions)
    return [sum(len(word) == 1 for word in words) / max(len(words), 1) for words in replies]
