"""Runs a reward function written for TRL or verl. Many calls of an async one may be open at once."""

from __future__ import annotations

import asyncio
import inspect
import json
import math
import reprlib
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from types import SimpleNamespace
from typing import Any

from cohort_child import Code, Function, MisuseError, Row, call, failure, run, serve, settle
from cohort_text import with_message

# In characters of JSON, to keep a reply within the limit on a line. The rest waits for the next reply.
FULL_REPLY = 300_000
LONGEST_EXTRA = 20_000


class OnlyHere:
    """A function that can be pickled, and does nothing in the process that unpickles it."""

    def __init__(self, function: Function) -> None:
        self.function = function

    def __call__(self, *arguments: Any, **keywords: Any) -> None:
        self.function(*arguments, **keywords)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, ("", "format")


class Log:
    """What one call tells `log_metric` and `log_extra`. A mistake in that costs a warning, and no reward."""

    def __init__(self) -> None:
        self.metrics: dict[str, list[float]] = {}
        self.columns: dict[str, list[Any]] = {}

    def add_metric(self, name: str, value: Any) -> None:
        if is_finite(value):
            self.metrics.setdefault(str(name), []).append(float(value))
        else:
            warnings.warn(f"log_metric leaves out a value of `{name}` that is no finite number", stacklevel=3)

    def add_extra(self, column: str, values: Any) -> None:
        self.columns.setdefault(str(column), []).extend(map(as_json, values if is_list(values) else [values]))

    def by_row(self, count: int) -> list[Row]:
        logs: list[Row] = [{"extra": {}} for _ in range(count)]
        logs[0]["metrics"] = {
            name: {"value": math.fsum(value / len(values) for value in values), "count": len(values)}
            for name, values in self.metrics.items()
        }
        for column, values in self.columns.items():
            if len(values) != count:
                message = f"log_extra leaves out `{column}`, which needs one value for each completion"
                warnings.warn(message, stacklevel=1)
                continue
            for log, value in zip(logs, values):
                log["extra"][column] = value
        return logs


def is_list(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, (str, bytes, Mapping))


def is_finite(value: Any) -> bool:
    try:
        return not isinstance(value, (str, bytes)) and math.isfinite(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return False


def as_json(value: Any) -> Any:
    """A copy that JSON can hold, or else the start of how it prints."""

    def plain(thing: Any) -> Any:
        return thing.tolist() if hasattr(thing, "tolist") else str(thing)

    try:
        text = json.dumps(value, default=plain, allow_nan=False, ensure_ascii=False)
    except (TypeError, ValueError):
        return str(value)[:LONGEST_EXTRA]
    return json.loads(text) if len(text) <= LONGEST_EXTRA else str(value)[:LONGEST_EXTRA]


def trl_arguments(rows: list[Row], trainer_state: Row, log: Log) -> Row:
    def conversation(row: Row, role: str, value: Any) -> Any:
        message = {"role": role, "content": value}
        if isinstance(row["prompt"], str):
            return with_message(value, message)
        return [message] if isinstance(value, str) else value

    names = dict.fromkeys(
        name for row in rows for name in row["columns"] if name not in ("prompt", "completion")
    )
    has_answers = any(row["answer"] is not None for row in rows)
    environments = [
        SimpleNamespace(**row["environment"]) for row in rows if row.get("environment") is not None
    ]
    return {
        **({"answer": [row["answer"] for row in rows]} if has_answers else {}),
        **{name: [row["columns"].get(name) for row in rows] for name in names},
        "prompts": [conversation(row, "user", row["prompt"]) for row in rows],
        "completions": [
            conversation(row, "assistant", row.get("messages", row["completion"])) for row in rows
        ],
        "completion_ids": [row["completion_ids"] for row in rows],
        **({"environments": environments} if environments else {}),
        "trainer_state": SimpleNamespace(**trainer_state),
        "log_extra": OnlyHere(log.add_extra),
        "log_metric": OnlyHere(log.add_metric),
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


def attempt(function: Function, offered: Row) -> Any:
    """What it returns, or the exception that it raises."""
    try:
        return call(function, offered)
    except BaseException as error:
        return error


async def outcome(started: Any) -> Any:
    try:
        return await settle(started)
    except BaseException as error:
        # A SystemExit that left its task would stop the event loop.
        return error


def raised(error: BaseException) -> Row:
    return {**failure(error), "may_pass": not isinstance(error, MisuseError)}


def verdict(value: Any) -> Row:
    if isinstance(value, BaseException):
        return failure(value)
    if value is None or is_finite(value):
        return {"reward": None if value is None else float(value)}
    shown = "NaN" if isinstance(value, float) and math.isnan(value) else reprlib.repr(value)
    return {"error": f"it returned {shown}, not a finite number or None"}


def verl_verdict(result: Any) -> Row:
    if isinstance(result, BaseException):
        return raised(result)
    return verdict(result.get("score", result) if isinstance(result, Mapping) else result)


def trl_verdicts(result: Any, count: int, log: Log) -> list[Row]:
    if isinstance(result, BaseException):
        return [raised(result)] * count
    if not is_list(result):
        raise MisuseError(
            f"it returned {reprlib.repr(result)}, not a list with one reward for each completion"
        )
    values = list(result)
    if len(values) != count:
        raise MisuseError(f"it returned {len(values)} rewards for {count} completions")
    return [{**verdict(value), "logs": logs} for value, logs in zip(values, log.by_row(count))]


class Calls:
    def __init__(self) -> None:
        self.open: set[asyncio.Task[None]] = set()
        # Verdicts that Cohort has yet to get.
        self.ready: deque[Row] = deque()

    def load(self, code: Code) -> Callable[[Row], list[Row]]:
        self.function = code.load()
        self.parameters = parameters = inspect.signature(self.function).parameters
        for single in parameters.keys() & {"completion", "prompt"}:
            if parameters[single].default is inspect.Parameter.empty:
                raise MisuseError(
                    f"it takes `{single}`; call that `{single}s`, since it gets lists and returns a list"
                )
        self.is_verl = "solution_str" in parameters or (
            code.name == "compute_score" and "completions" not in parameters
        )
        return self.answer

    def answer(self, request: Row) -> list[Row]:
        if "check" in request:
            self.check_kwargs(request["check"])
        elif "wait" in request:
            run(self.wait(request["wait"]))
        else:
            self.begin(request)
        reply = []
        size = 0
        while self.ready and size < FULL_REPLY:
            reply.append(self.ready.popleft())
            size += len(json.dumps(reply[-1]))
        return reply

    def check_kwargs(self, kwargs: Row) -> None:
        takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in self.parameters.values())
        row: Row = {"columns": {}, "completion": None, "answer": None}
        ours = verl_arguments(row) if self.is_verl else trl_arguments([], {}, Log())
        for name in kwargs:
            if name in ours:
                raise MisuseError(f"its `kwargs` have `{name}`, which Cohort passes itself; use another name")
            if name not in self.parameters and not takes_any:
                raise MisuseError(f"its `kwargs` have `{name}`, but it takes: {', '.join(self.parameters)}")

    def begin(self, request: Row) -> None:
        rows = request["rows"]
        log = Log()

        def finish(results: list[Any]) -> None:
            try:
                if self.is_verl:
                    verdicts = list(map(verl_verdict, results))
                else:
                    verdicts = trl_verdicts(results[0], len(rows), log)
            except BaseException as error:
                verdicts = [raised(error)] * len(rows)
            self.ready.extend({"call": request["call"], **verdict} for verdict in verdicts)

        if self.is_verl:
            offers = list(map(verl_arguments, rows))
        else:
            offers = [trl_arguments(rows, request["trainer_state"], log)]
        # Started outside the loop, so that a plain function may run one of its own.
        started = [attempt(self.function, {**offered, **request["kwargs"]}) for offered in offers]
        if any(map(inspect.isawaitable, started)):
            run(self.leave_running(started, finish))
        else:
            finish(started)

    async def leave_running(self, started: list[Any], finish: Callable[[list[Any]], None]) -> None:
        async def see_through() -> None:
            finish(await asyncio.gather(*map(outcome, started)))

        task = asyncio.create_task(see_through())
        self.open.add(task)
        task.add_done_callback(self.open.discard)
        await self.wait(0)

    async def wait(self, seconds: float) -> None:
        if self.open and not self.ready:
            await asyncio.wait(self.open, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)

    async def cancel(self) -> None:
        for task in self.open:
            task.cancel()


def main() -> None:
    calls = Calls()
    try:
        serve(calls.load)
    finally:
        # As a thread of Cohort's caller, this shim is not killed, and the event loop outlives it.
        if calls.open:
            run(calls.cancel())


main()
