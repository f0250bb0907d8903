"""Runs a reward function written for TRL or verl, on one batch of rows at a time."""

from __future__ import annotations

import asyncio
import inspect
import math
import reprlib
from collections.abc import Callable, Iterable, Mapping
from types import SimpleNamespace
from typing import Any

from cohort_child import LONGEST_ERROR, Code, Function, MisuseError, Row, call, failure, run, serve, settle
from cohort_text import with_message

# Characters for all the errors of a batch, so that its reply stays within the limit on a line.
ERROR_BUDGET = 150_000
# Takes any arguments and has no effect. Unlike a function of this shim, it can be unpickled anywhere.
IGNORE = "".format


def trl_arguments(rows: list[Row], trainer_state: Row) -> Row:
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
        "trainer_state": SimpleNamespace(**trainer_state),
        "log_extra": IGNORE,
        "log_metric": IGNORE,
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


def score_batch(function: Function, request: Row) -> list[Any]:
    values = run(call(function, trl_arguments(request["rows"], request["trainer_state"])))
    if isinstance(values, (str, bytes, Mapping)) or not isinstance(values, Iterable):
        raise MisuseError(
            f"it returned {reprlib.repr(values)}, not a list with one reward for each completion"
        )
    return list(values)


def score_each(function: Function, request: Row) -> list[Any]:
    def start(row: Row) -> Any:
        try:
            return call(function, verl_arguments(row))
        except (Exception, SystemExit) as error:
            return error

    async def finish(started: list[Any]) -> list[Any]:
        return await asyncio.gather(*map(settle, started), return_exceptions=True)

    # Started outside the loop, so that a plain function may run one of its own.
    values = run(finish([start(row) for row in request["rows"]]))
    return [value.get("score", value) if isinstance(value, Mapping) else value for value in values]


def verdict(value: Any, longest_error: int) -> Row:
    if value is None:
        return {"reward": None}
    if isinstance(value, BaseException):
        return failure(value, longest_error)
    try:
        if not isinstance(value, (str, bytes)) and math.isfinite(value):
            return {"reward": float(value)}
    except (TypeError, ValueError, OverflowError):
        pass
    shown = "NaN" if isinstance(value, float) and math.isnan(value) else reprlib.repr(value)
    return {"error": f"it returned {shown}, not a finite number or None"}


def start(code: Code) -> Callable[[Row], list[Row]]:
    function = code.load()
    parameters = inspect.signature(function).parameters
    for single in parameters.keys() & {"completion", "prompt"}:
        if parameters[single].default is inspect.Parameter.empty:
            raise MisuseError(
                f"it takes `{single}`; call that `{single}s`, since it gets lists and returns a list"
            )
    is_verl = "solution_str" in parameters or (code.name == "compute_score" and "completions" not in parameters)
    score = score_each if is_verl else score_batch

    def answer(request: Row) -> list[Row]:
        longest_error = min(LONGEST_ERROR, ERROR_BUDGET // len(request["rows"]))
        return [verdict(value, longest_error) for value in score(function, request)]

    return answer


serve(start)
