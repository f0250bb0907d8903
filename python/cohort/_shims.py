"""Runs the trainer's shims as threads of this process, so that they can call its callables.

The trainer sends a shim's source over a connection. Everywhere else a shim has a process to itself;
see `Host` in `cohort_child.py`, whose place `SharedHost` takes here.
"""

import asyncio
import builtins
import contextlib
import functools
import os
import random
import sys
import threading
from collections.abc import Callable, Coroutine, Iterator, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import IO, Any

Function = Callable[..., Any]
# All episodes share this process's environment, so they must take these from their arguments.
OF_ONE_EPISODE = ("OPENAI_BASE_URL", "OPENAI_API_KEY")
SEEDING = threading.Lock()
LOOP_START = threading.Lock()


@functools.cache
def start_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()

    def run() -> None:
        # These two leave the loop, after they have ended the task that raised them.
        while True:
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                loop.run_forever()

    threading.Thread(target=run, name="cohort-loop", daemon=True).start()
    return loop


def shared_loop() -> asyncio.AbstractEventLoop:
    """One for all runs, because a client that is kept between calls is tied to its loop."""
    with LOOP_START:
        return start_loop()


@dataclass(frozen=True)
class Code:
    name: str
    callables: Mapping[str, Function]

    def load(self, kind: str = "function") -> Function:
        if self.name not in self.callables:
            raise LookupError(f"the run needs the {kind} `{self.name}`; pass it in its setting again")
        return self.callables[self.name]


class Shims:
    """What the shims of one run share."""

    def __init__(self, callables: Mapping[str, Function]) -> None:
        self.callables = callables
        self.latest_exception: BaseException | None = None
        self.former_variables: dict[str, str | None] = {}

    def serve(self, greeting: dict[str, Any], requests: IO[bytes], replies: IO[bytes]) -> None:
        """Returns when the trainer hangs up."""
        if "cohort_text" not in sys.modules:
            text = module_of("cohort_text", greeting["cohort_text"], SOURCE=greeting["cohort_text"])
            sys.modules.setdefault("cohort_text", text)
        code = [Code(name, self.callables) for name in greeting["names"]]
        host = SharedHost(self, code, requests, replies)
        child = module_of("cohort_child", greeting["cohort_child"], SHARED_HOST=host)

        def import_own_child(name: str, *rest: Any) -> Any:
            return child if name == "cohort_child" else __import__(name, *rest)

        own_builtins = {**vars(builtins), "__import__": import_own_child}
        module_of(__name__, greeting["shim"], __builtins__=own_builtins)

    def restore_variables(self) -> None:
        for name, value in list(self.former_variables.items()):
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def module_of(name: str, source: str, **members: Any) -> ModuleType:
    module = ModuleType(name)
    vars(module).update(members)
    exec(source, vars(module))
    return module


@dataclass(frozen=True)
class SharedHost:
    shims: Shims
    code: list[Code]
    requests: IO[bytes]
    replies: IO[bytes]
    own_files = (os.path.dirname(__file__),)

    def connect(self) -> tuple[IO[bytes], IO[bytes]]:
        return self.requests, self.replies

    def wait_for(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        return asyncio.run_coroutine_threadsafe(coroutine, shared_loop()).result()

    @contextlib.contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """One episode at a time borrows the global generators, and gives them back as they were."""
        with SEEDING, contextlib.ExitStack() as restore:
            restore.callback(random.setstate, random.getstate())
            random.seed(seed)
            if numpy := sys.modules.get("numpy"):
                restore.callback(numpy.random.set_state, numpy.random.get_state())
                numpy.random.seed(seed)
            yield

    def begin_episode(self, seed: int, variables: dict[str, str]) -> None:
        for name in variables.keys() - OF_ONE_EPISODE:
            self.shims.former_variables.setdefault(name, os.environ.get(name))
            os.environ[name] = variables[name]

    def note_exception(self, error: BaseException) -> None:
        # A shim's own complaint has no traceback worth seeing.
        if type(error).__module__ != "cohort_child":
            self.shims.latest_exception = error
