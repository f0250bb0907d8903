"""Runs the user's tools for Cohort, one turn's calls at a time. Cohort puts tool_schema.py in front."""

import asyncio
import contextlib
import inspect
import json
import reprlib
import typing
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from cohort_child import HOST, Code, Function, MisuseError, Row, call, failure, finite, run, serve, settle

if typing.TYPE_CHECKING:
    from tool_schema import tool_schema

# Characters for the results of a turn, or for an environment's attributes: a reply has a limit too.
REPLY_BUDGET = 150_000
MOST_THREADS = 16


class Tool:
    def __init__(self, function: Function) -> None:
        self.function = function
        self.schema = tool_schema(function)


class Tools:
    def __init__(self, *codes: Code) -> None:
        self.environment: Any = None
        self.functions: dict[str, Tool] = {}
        for code in codes:
            entry = code.load()
            if not is_factory(entry):
                add_tool(self.functions, getattr(entry, "__name__", code.name), entry)
            elif self.environment is None:
                self.environment = make_environment(entry, code.name)
            else:
                raise MisuseError(f"`{code.name}` is a second environment, and an episode has only one")
        self.offered = self.with_methods()
        self.threads = ThreadPoolExecutor(MOST_THREADS)

    def with_methods(self) -> dict[str, Tool]:
        tools = dict(self.functions)
        # On the class, since looking at an instance would evaluate its properties.
        for name, _ in inspect.getmembers(type(self.environment), inspect.isfunction):
            if not name.startswith("_") and name not in ("reset", "get_reward"):
                add_tool(tools, name, getattr(self.environment, name))
        return tools

    def __call__(self, request: Row) -> Any:
        return getattr(self, request.pop("do"))(**request)

    def describe(self) -> Row:
        return {
            "schemas": [tool.schema for tool in self.offered.values()],
            "environment": None if self.environment is None else type(self.environment).__name__,
            "gives_reward": hasattr(self.environment, "get_reward"),
        }

    def reset(self, task: Row, seed: int) -> Row:
        with HOST.seeded(seed):
            observation = run(call(self.environment.reset, task))
        if not (observation is None or isinstance(observation, str) or is_content(observation)):
            raise MisuseError(f"it must return text or None, not {reprlib.repr(observation)}")
        # One that stands in for several environments has chosen its class only now.
        self.offered = self.with_methods()
        return {"observation": as_text(observation or ""), "offer": self.describe()}

    def use(self, calls: list[Row]) -> list[Row]:
        """An environment's plain methods run in order, since each may depend on the one before."""
        in_threads = {
            position: self.threads.submit(self.begin, **one)
            for position, one in enumerate(calls)
            if len(calls) > 1 and one["name"] in self.functions
        }
        begun = [in_threads.get(position) or self.begin(**one) for position, one in enumerate(calls)]

        async def finish(position: int) -> Any:
            value = begun[position]
            try:
                return await settle(await asyncio.wrap_future(value) if position in in_threads else value)
            except (Exception, SystemExit) as error:
                return error

        async def finish_all() -> list[Any]:
            return await asyncio.gather(*map(finish, range(len(calls))))

        return [tool_result(value, REPLY_BUDGET // len(calls)) for value in run(finish_all())]

    def begin(self, name: str, arguments: Row) -> Any:
        """The call's value, something to await for it, or its exception."""
        if name not in self.offered:
            return MisuseError(f"Tool {name} not found.")
        declared = self.offered[name].schema["function"]["parameters"]["properties"]
        for key, value in arguments.items():
            # Cohort reads a larger whole number as a float, which has lost its last digits.
            if (
                declared.get(key, {}).get("type") == "integer"
                and isinstance(value, float)
                and abs(value) >= 2**63
            ):
                return MisuseError(f"The argument {key} is too large.")
        try:
            return self.offered[name].function(**arguments)
        except (Exception, SystemExit) as error:
            return error

    def conclude(self) -> Row:
        reward = run(self.environment.get_reward()) if hasattr(self.environment, "get_reward") else None
        return {
            "reward": None if reward is None else finite(reward, "its reward"),
            "attributes": attributes(self.environment),
        }


def add_tool(tools: dict[str, Tool], name: str, function: Function) -> None:
    if name in tools:
        raise MisuseError(f"two tools are called `{name}`; rename one")
    if not hasattr(function, "__name__"):
        raise MisuseError(f"`{name}` cannot be a tool: it must be a function or a method")
    try:
        tools[name] = Tool(function)
    except (MisuseError, NameError) as error:
        raise MisuseError(f"`{name}` cannot be a tool: {error}") from None


def is_factory(entry: Function) -> bool:
    """A tool without arguments differs from a factory in its docstring, and in the type of its result."""
    if inspect.isclass(entry):
        return True
    parameters = inspect.signature(entry).parameters.values()
    if any(parameter.default is parameter.empty for parameter in parameters):
        return False
    if not inspect.isroutine(entry) or not entry.__doc__:
        return True
    try:
        return hasattr(typing.get_type_hints(entry).get("return"), "reset")
    except NameError:
        return False


def make_environment(factory: Function, name: str) -> Any:
    environment = run(factory())
    if callable(getattr(environment, "reset", None)):
        return environment
    if inspect.isclass(factory):
        raise MisuseError(f"the class `{name}` has no method `reset`")
    raise MisuseError(
        f"`{name}` is neither a tool, which needs a docstring, nor makes an environment, which needs `reset`"
    )


def is_content(value: Any) -> bool:
    """Whether it is a list of the blocks that a chat message may consist of."""
    is_filled = isinstance(value, list) and len(value) > 0
    return is_filled and all(isinstance(x, dict) and x.get("type") in ("text", "image") for x in value)


def as_text(value: Any) -> str:
    if not is_content(value):
        return str(value)
    if any(block["type"] == "image" for block in value):
        raise MisuseError("it returned an image, and the model reads only text")
    return "".join(block["text"] for block in value)


def tool_result(value: Any, longest: int) -> Row:
    if callable(getattr(value, "reset", None)) and hasattr(value, "get_reward"):
        raise MisuseError(
            f"one returned an environment. To mark it as a factory, annotate it `-> {type(value).__name__}`"
        )
    has_failed = isinstance(value, BaseException)
    try:
        text = str({"error": str(value)}) if has_failed else as_text(value)
    except ValueError as error:
        # As for a number with thousands of digits.
        return tool_result(error, longest)
    # With no frame but ours, the model named a wrong tool or wrong arguments, and the tool never ran.
    frames = value.__traceback__ if has_failed else None
    return {
        "content": text if len(text) <= longest else f"{text[:longest]} [cut short]",
        "has_failed": has_failed,
        "exception": failure(value, longest // 10)["error"] if frames and frames.tb_next else None,
    }


def attributes(environment: Any) -> Row:
    """The public ones that JSON can hold. The smallest come first, as long as there is room."""
    written = {}
    for name in dir(environment):
        if not name.startswith("_"):
            with contextlib.suppress(Exception):
                value = getattr(environment, name)
                written[name] = json.dumps(value, allow_nan=False, default=lambda array: array.tolist())
    kept = {}
    room = REPLY_BUDGET
    for name in sorted(written, key=lambda name: len(written[name])):
        room -= len(written[name])
        if room >= 0:
            kept[name] = json.loads(written[name])
    return kept


serve(Tools)
