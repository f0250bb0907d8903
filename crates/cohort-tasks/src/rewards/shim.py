"""Serve a reward function written for TRL or verl: python shim.py FILE FUNCTION.

Each line in is a batch, a list of rows. Out goes one line when the function is loaded, then one for each row.
"""

from __future__ import annotations

import asyncio
import inspect
import math
import reprlib
import sys
from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import Any

from cohort_child import LOOP, Channel, Function, MisuseError, Row, call, failure, load, settle


class Text(str):
    """Text that also reads as a conversation of one message, as `completion[0]["content"]` expects."""

    message: dict[str, str]

    def __getitem__(self, key: Any) -> str:
        if isinstance(key, str):
            return self.message[key]
        if key in (0, -1):
            return with_message(str(self)[key] if self else "", self.message)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self.message.get(key, default)


def with_message(text: str, message: dict[str, str]) -> Text:
    both = Text(text)
    both.message = message
    return both


def trl_arguments(rows: list[Row]) -> Row:
    def conversation(row: Row, role: str, value: Any) -> Any:
        message = {"role": role, "content": value}
        if isinstance(row["prompt"], str):
            return with_message(value, message)
        return [message] if isinstance(value, str) else value

    names = dict.fromkeys(
        name for row in rows for name in row["columns"] if name not in ("prompt", "completion")
    )
    has_answers = any(row["answer"] is not None for row in rows)
    return {
        **({"answer": [row["answer"] for row in rows]} if has_answers else {}),
        **{name: [row["columns"].get(name) for row in rows] for name in names},
        "prompts": [conversation(row, "user", row["prompt"]) for row in rows],
        "completions": [conversation(row, "assistant", row["completion"]) for row in rows],
        "completion_ids": [row["completion_ids"] for row in rows],
        "trainer_state": SimpleNamespace(global_step=rows[0]["steps_done"], max_steps=rows[0]["steps"]),
        "log_extra": lambda *_, **__: None,
        "log_metric": lambda *_, **__: None,
    }


def verl_arguments(row: Row) -> Row:
    columns = row["columns"]
    reward_model = columns.get("reward_model")
    return {
        "data_source": columns.get("data_source"),
        "solution_str": row["completion"],
        "ground_truth": reward_model.get("ground_truth") if isinstance(reward_model, dict) else row["answer"],
        "extra_info": columns.get("extra_info", columns),
    }


def score_batch(function: Function, rows: list[Row]) -> list[Row]:
    values = LOOP.run_until_complete(settle(call(function, trl_arguments(rows))))
    if isinstance(values, (str, bytes, Mapping)) or not isinstance(values, Iterable):
        raise MisuseError(
            f"it returned {reprlib.repr(values)}, not a list with one reward for each completion"
        )
    values = list(values)
    if len(values) != len(rows):
        raise MisuseError(f"it returned {len(values)} rewards for {len(rows)} completions")
    return [reply(value) for value in values]


def score_each(function: Function, rows: list[Row]) -> list[Row]:
    def start(row: Row) -> Any:
        try:
            return call(function, verl_arguments(row))
        except Exception as error:
            return error

    async def finish(started: list[Any]) -> list[Any]:
        return await asyncio.gather(*map(settle, started), return_exceptions=True)

    # Started outside the loop, so that a plain function may run one of its own.
    values = LOOP.run_until_complete(finish([start(row) for row in rows]))
    return [reply(value.get("score", value) if isinstance(value, Mapping) else value) for value in values]


def reply(value: Any) -> Row:
    if value is None:
        return {"reward": None}
    if isinstance(value, BaseException):
        return failure(value)
    try:
        if not isinstance(value, (str, bytes)) and math.isfinite(value):
            return {"reward": float(value)}
    except (TypeError, ValueError, OverflowError):
        pass
    shown = "NaN" if isinstance(value, float) and math.isnan(value) else reprlib.repr(value)
    return {"error": f"it returned {shown}, not a finite number or None"}


def serve(path: str, name: str) -> None:
    channel = Channel()
    try:
        function = load(path, name)
        parameters = inspect.signature(function).parameters
        for single in parameters.keys() & {"completion", "prompt"}:
            if parameters[single].default is inspect.Parameter.empty:
                raise MisuseError(
                    f"it takes `{single}`; call that `{single}s`, since it gets lists and returns a list"
                )
    except (Exception, SystemExit) as error:
        return channel.send(failure(error))
    is_verl = "solution_str" in parameters or (name == "compute_score" and "completions" not in parameters)
    channel.send(reply(None))
    for rows in channel:
        try:
            lines = (score_each if is_verl else score_batch)(function, rows)
        except (Exception, SystemExit) as error:
            lines = [failure(error)] * len(rows)
        channel.send(*lines)


if __name__ == "__main__":
    serve(*sys.argv[1:])
