"""What the shims share: loading the user's code, calling it, and exchanging JSON Lines with Cohort."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import functools
import importlib.util
import inspect
import json
import math
import os
import random
import reprlib
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Coroutine, Iterator
from types import ModuleType
from typing import IO, Any

Row = dict[str, Any]
Function = Callable[..., Any]
LONGEST_ERROR = 8000
# Seconds for which an episode waits to have the random generators to itself.
SEEDING_PATIENCE = 0.5


class MisuseError(Exception):
    """A mistake that needs no traceback."""


class Channel:
    def __init__(self, requests: IO[bytes], replies: IO[bytes]) -> None:
        self.requests = requests
        self.replies = replies

    def __iter__(self) -> Iterator[Any]:
        return map(json.loads, self.requests)

    def send(self, line: Row) -> None:
        self.replies.write(json.dumps(line, ensure_ascii=False).encode(errors="replace") + b"\n")
        self.replies.flush()


@functools.cache
def import_file(path: str) -> ModuleType:
    """In such a way that the workers of a process pool find its functions, however they are started."""
    sys.argv = [path]
    sys.path.insert(0, os.path.dirname(path))
    stem = os.path.splitext(os.path.basename(path))[0]
    found = None if "." in stem or stem in sys.modules else importlib.util.find_spec(stem)
    is_importable = found is not None and found.origin == path
    spec = importlib.util.spec_from_file_location(stem if is_importable else "__mp_main__", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if not is_importable:
        # Its name is taken, as that of math.py is, or is none. A worker loads a main script by its path.
        module.__spec__ = None
        sys.modules["__main__"] = module
    spec.loader.exec_module(module)
    return module


def import_module(name: str) -> ModuleType:
    sys.argv = [name]
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        advice = "It is not in the current folder either. Code in a file is named as file.py:name."
        raise MisuseError(f"{missing_module(error.name)} {advice}") from None


def missing_module(name: str | None) -> str:
    """Which interpreter lacks it is the first thing to know, since a machine has several."""
    is_callers = "SHARED_HOST" in globals()
    other = "" if is_callers else ", or choose another interpreter with python=PATH"
    return f"{sys.executable} finds no module `{name}`. Install it for that interpreter{other}."


class Code:
    """What a setting names as `file.py:name` or `package.module.name`."""

    def __init__(self, home: str, name: str) -> None:
        self.is_file = home.endswith(".py")
        self.home = os.path.abspath(home) if self.is_file else home
        self.name = name

    def load(self, kind: str = "function") -> Function:
        """`kind` is "function" or "class", and only words the error."""
        module = import_file(self.home) if self.is_file else import_module(self.home)
        function: Function | None = getattr(module, self.name, None)
        if function is None or not callable(function):
            is_kind = inspect.isclass if kind == "class" else inspect.isfunction
            found = ", ".join(key for key, value in vars(module).items() if is_kind(value))
            raise MisuseError(f"{self.home} has no {kind} `{self.name}`; it has: {found or 'none'}")
        return function


class Host:
    """A process that Cohort started for one shim.

    A shim may instead run as a thread of the Python program that started Cohort, beside other shims. That
    program brings a host of its own, with these members. So a shim leaves all that is global to its host.
    """

    # How the names of the files begin that lie between a shim and the user's code.
    own_files: tuple[str, ...] = ()

    def __init__(self) -> None:
        self.code = [Code(path, name) for path, name in zip(sys.argv[1::2], sys.argv[2::2])]
        # One loop for the whole run, because clients that are kept between calls are tied to theirs.
        self.loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self.loop)
        self.has_guests = False
        self.seeding = threading.Lock()

    def connect(self) -> tuple[IO[bytes], IO[bytes]]:
        """Moves the protocol to descriptors of its own, out of reach of print(), input() and C libraries."""
        requests = os.fdopen(os.dup(0), "rb")
        replies = os.fdopen(os.dup(1), "wb")
        nothing = os.open(os.devnull, os.O_RDWR)
        os.dup2(nothing, 0)
        os.dup2(2, 1)

        def disconnect() -> None:
            for pipe in requests, replies:
                os.dup2(nothing, pipe.fileno(), inheritable=False)

        # A fork that returns into the shim would otherwise take requests, and answer them.
        os.register_at_fork(after_in_child=disconnect)
        return requests, replies

    def wait_for(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        if self.has_guests:
            return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result()
        return self.loop.run_until_complete(coroutine)

    def admit(self, address: str, talk: Callable[[Channel], None]) -> None:
        """Runs the shim once more, as a thread with its own connection. All guests share the event loop."""
        if not self.has_guests:
            self.has_guests = True
            threading.Thread(target=self.keep_loop_running, daemon=True).start()
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(address)

        def visit() -> None:
            # Cohort hangs up on an episode that it has given up.
            with contextlib.suppress(OSError), connection, connection.makefile("rb") as requests:
                talk(Channel(requests, connection.makefile("wb")))

        threading.Thread(target=visit, daemon=True).start()

    def keep_loop_running(self) -> None:
        while True:
            # A task that raises this has failed, and the others go on.
            with contextlib.suppress(SystemExit):
                self.loop.run_forever()

    @contextlib.contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """Within this, the global random generators give what `seed` decides."""
        with contextlib.ExitStack() as turn:
            # Guests take turns, but slow ones would hold up all the others until those count as hung.
            if self.seeding.acquire(timeout=SEEDING_PATIENCE):
                turn.callback(self.seeding.release)
            random.seed(seed)
            if "numpy" in sys.modules:
                sys.modules["numpy"].random.seed(seed)
            yield

    def begin_episode(self, seed: int, variables: dict[str, str]) -> None:
        if self.has_guests:
            # A client that read its key from the environment would speak for another episode.
            os.environ.update({name: value for name, value in variables.items() if name != "OPENAI_API_KEY"})
            os.environ.pop("OPENAI_API_KEY", None)
        else:
            os.environ.update(variables)
            random.seed(seed)

    def note_exception(self, error: BaseException) -> None:
        """Is told of each exception that the user's code raised."""


HOST: Host = globals().get("SHARED_HOST") or Host()


def call(function: Function, offered: Row) -> Any:
    """Pass by keyword whatever the function takes."""
    parameters = inspect.signature(function).parameters.values()
    for parameter in parameters:
        is_named = parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        if is_named and parameter.default is parameter.empty and parameter.name not in offered:
            raise MisuseError(f"it takes `{parameter.name}`, which is not among: {', '.join(offered)}")
    if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters):
        offered = {
            parameter.name: offered[parameter.name] for parameter in parameters if parameter.name in offered
        }
    return function(**offered)


async def settle(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value


def failure(error: BaseException, longest: int = LONGEST_ERROR) -> Row:
    HOST.note_exception(error)
    text = str(error) if isinstance(error, MisuseError) else describe(error)
    if len(text) > longest:
        text = f"{text[: longest // 2]}\n...\n{text[-longest // 2 :]}"
    return {"error": text}


def describe(error: BaseException) -> str:
    # The traceback starts in the user's code.
    machinery = ("<", os.path.dirname(asyncio.__file__), *HOST.own_files)
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith(machinery):
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    number = error.errno if isinstance(error, OSError) else None
    # A library often words its own error for an import that failed.
    missing = next((one for one in (error, error.__cause__) if isinstance(one, ModuleNotFoundError)), None)
    if missing and missing.name:
        text += f"\n{missing_module(missing.name)}"
    elif number == errno.EMFILE:
        text += "\nIt has reached the limit on open files. Close them, or raise `ulimit -n`."
    elif number == errno.EAGAIN or text.endswith("can't start new thread"):
        text += "\nIf it was starting a process or a thread, raise `ulimit -u` or the container's pids limit."
    return f"it raised an exception\n{text}"


def finite(value: Any, what: str) -> float:
    """Takes NumPy's and PyTorch's numbers too."""
    if not hasattr(value, "__float__") or not math.isfinite(float(value)):
        raise MisuseError(f"{what} must be a finite number, not {reprlib.repr(value)}")
    return float(value)


def serve(start: Callable[..., Callable[[Row], Any]]) -> None:
    """`start` gets each `Code`, and makes the function that answers requests. Its end gets a reply too."""
    converse(start, Channel(*HOST.connect()))


def converse(start: Callable[..., Callable[[Row], Any]], channel: Channel) -> None:
    try:
        answer = start(*HOST.code)
    except BaseException as error:
        channel.send({"id": 0, **failure(error)})
        return
    channel.send({"id": 0, "answer": None})
    for message in channel:
        request = message["request"]
        try:
            if "guest" in request:
                HOST.admit(request["guest"], functools.partial(converse, start))
            channel.send({"id": message["id"], "answer": None if "guest" in request else answer(request)})
        except BaseException as error:
            channel.send({"id": message["id"], **failure(error)})


def run(value: Any) -> Any:
    """What a function gave, waited for if the function is async."""
    return HOST.wait_for(settle(value)) if inspect.isawaitable(value) else value
