"""Python values as the words of a command line. Only the trainer knows what they mean."""

import enum
import functools
import inspect
import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from cohort._caller import Caller
from cohort._earlier_run import Place
from cohort._inputs import Inputs, plain, rows_of
from cohort._shims import Function

SECTIONS_WITH_INPUTS = ("data", "warm_start", "lora", "eval")
DATA = ("data.train", "data.test", "warm_start.data")
MODELS = ("model", "teacher", "from", "lora.adapter")
REWARDS = ("reward", "eval.metric")
TEST_SPLITS = ("test", "validation", "valid", "val", "dev", "eval")


def prepare(settings: Mapping[str, Any], caller: Caller, inputs: Inputs) -> dict[str, Any]:
    """With a file for data that is in memory, and a name for each callable."""
    prepared = {}
    wants_threads = settings.get("reward_workers") not in (None, 1)
    for key, value in flatten(settings):
        if key in DATA:
            prepared[key] = sources(key, value, inputs)
        elif key in MODELS and isinstance(value, str | os.PathLike) and os.path.exists(value):
            prepared[key] = Place(value)
        else:
            prepared[key] = name_callables(value, caller, key in REWARDS and not wants_threads)
    return prepared


def flatten(settings: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if key == "data" and is_split(value):
            yield "data.train", value["train"]
            yield from [("data.test", value[split]) for split in TEST_SPLITS if split in value][:1]
        elif key in SECTIONS_WITH_INPUTS and isinstance(value, Mapping):
            yield from ((f"{key}.{name}", member) for name, member in value.items())
        elif key == "data" and value is not None:
            yield "data.train", value
        else:
            yield key, value


def is_split(data: Any) -> bool:
    """As a `DatasetDict` is."""
    return isinstance(data, Mapping) and hasattr(data, "column_names") and "train" in data


def sources(key: str, data: Any, inputs: Inputs) -> Any:
    def is_source(value: Any) -> bool:
        return isinstance(value, str | os.PathLike)

    def is_data_set(value: Any) -> bool:
        has_rows = isinstance(value, list) and bool(value) and isinstance(value[0], Mapping)
        return has_rows or hasattr(value, "column_names") or hasattr(value, "columns")

    if data is None or is_source(data) or (isinstance(data, list) and data and all(map(is_source, data))):
        return data
    if isinstance(data, Mapping) and data and all(map(is_data_set, data.values())) and key == "data.test":
        return [inputs.store_rows(name, rows_of(rows)) for name, rows in data.items()]
    return inputs.store_rows(key.removeprefix("data."), rows_of(data))


def name_callables(value: Any, caller: Caller, needs_own_thread: bool) -> Any:
    if isinstance(value, Mapping):
        return {key: name_callables(item, caller, needs_own_thread) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [name_callables(item, caller, needs_own_thread) for item in value]
    if not callable(value):
        return value
    return register(caller, name_of(value), on_own_thread(value, caller) if needs_own_thread else value)


def register(caller: Caller, name: str, function: Function) -> str:
    """Gives the words by which a setting names `function`."""
    name = re.sub(r"\W+", "_", name.strip("<>"))
    names = (name, *(f"{name}_{number}" for number in range(2, len(caller.callables) + 3)))
    free = next(name for name in names if name not in caller.callables)
    caller.callables[free] = function
    return f"caller:{free}"


def name_of(function: Any) -> str:
    while isinstance(function, functools.partial) and not hasattr(function, "__name__"):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))


def is_async(function: Any) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


@dataclass(frozen=True)
class Raised:
    error: Exception


def on_own_thread(function: Function, caller: Caller) -> Function:
    """It may need the main thread, as Math-Verify's alarm does, or the one that opened a database."""
    if is_async(function):
        return function

    @functools.wraps(function, updated=())
    def call(*arguments: Any, **keywords: Any) -> Any:
        def attempt() -> Any:
            try:
                return function(*arguments, **keywords)
            except Exception as error:
                return Raised(error)

        outcome = caller.on_own_thread(attempt).result()
        if isinstance(outcome, Raised):
            raise outcome.error
        return outcome

    return call


def words(settings: Mapping[str, Any]) -> list[str]:
    return [f"{key}={text(encodable(value, key))}" for key, value in settings.items()]


def text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def encodable(value: Any, key: str) -> Any:
    if isinstance(value, enum.Enum):
        return encodable(value.value, key)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {str(name): encodable(item, f"{key}.{name}") for name, item in value.items()}
    if isinstance(value, list | tuple | set):
        return [encodable(item, key) for item in (sorted(value) if isinstance(value, set) else value)]
    # As null, NaN would unset the setting.
    is_nan = isinstance(value, float) and math.isnan(value)
    return "nan" if is_nan else plain(value, f"the setting {key}")
