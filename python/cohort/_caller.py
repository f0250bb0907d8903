"""Runs the trainer, and attends to it until it ends. `support/caller.rs` is the other end."""

import contextlib
import functools
import json
import os
import queue
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import IO, Any, TypeVar

from cohort._binary import Error, find_binary
from cohort._display import Display
from cohort._shims import Function, Shims

T = TypeVar("T")
Event = dict[str, Any]
Listener = Callable[[Event], Any]
INTERRUPTED = 130
# The path of a socket may have about 100 bytes.
LONGEST_SOCKET_FOLDER = 70


class Caller:
    """Holds the callables that settings name as `caller:NAME`, for any number of commands."""

    def __init__(self) -> None:
        self.callables: dict[str, Function] = {}
        self._command: Command | None = None

    def run(
        self, arguments: Sequence[str], display: Display, listener: Listener | None = None, stdin: str = ""
    ) -> str:
        """Gives what the command printed. `listener` answers the events of a training run."""
        if self._command is not None:
            raise Error("this run is still going; wait until it has ended")
        self._command = Command(self.callables, display, listener)
        try:
            return self._command.run(arguments, stdin)
        finally:
            self._command = None

    def on_own_thread(self, work: Callable[[], T]) -> Future[T]:
        """Has the thread that called `run` do `work`. An exception stops the command, and leaves `run`."""
        command = self._command
        if command is None:
            raise Error("the run has ended")
        return command.submit(work)


class Command:
    """One process of the trainer. Threads listen to it, and leave jobs for the caller's own thread."""

    def __init__(
        self, callables: Mapping[str, Function], display: Display, listener: Listener | None
    ) -> None:
        self.shims = Shims(callables)
        self.display = display
        self.listener = listener
        # None says that the process has ended, and that all it sent is in the queue.
        self.jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self.unfinished: set[Future[Any]] = set()
        self.event_reader: threading.Thread | None = None
        self.stop_cause: BaseException | None = None
        self.error: str | None = None

    def run(self, arguments: Sequence[str], stdin: str) -> str:
        with self.listen() as address, tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as printed:
            given.write(stdin.encode())
            given.seek(0)
            # A reward in a file then gets this interpreter, whose environment need not be activated.
            path = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
            # In a session of its own, it gets each Ctrl-C once: from us.
            process = subprocess.Popen(
                [find_binary(), *arguments],
                stdin=given,
                stdout=printed,
                stderr=subprocess.PIPE,
                env={**os.environ, "PATH": path, "COHORT_CALLER": address},
                start_new_session=True,
            )
            try:
                in_background(self.relay_messages, process)
                self.attend(process)
            finally:
                process.terminate()
                self.shims.restore_variables()
                for future in list(self.unfinished):
                    future.cancel()
            self.check_ending(process.returncode)
            printed.seek(0)
            return printed.read().decode()

    def attend(self, process: subprocess.Popen[bytes]) -> None:
        while True:
            try:
                job = self.jobs.get()
                if job is None:
                    return
                job()
            except BaseException as cause:
                # A second signal ends it without saving, which only a person may ask for.
                if self.stop_cause is None or isinstance(cause, KeyboardInterrupt):
                    process.send_signal(signal.SIGINT)
                self.stop_cause = self.stop_cause or cause

    def check_ending(self, status: int) -> None:
        if self.stop_cause is not None:
            raise self.stop_cause
        if status == INTERRUPTED:
            raise Error("a signal has stopped the trainer")
        if status < 0:
            hint = ", as happens when memory runs out" if status == -signal.SIGKILL else ""
            raise Error(f"the trainer was killed by signal {-status}{hint}")
        if status != 0:
            message = self.error or f"the trainer ended with status {status}; its messages say why"
            raise Error(message) from self.shims.latest_exception

    def submit(self, work: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self.unfinished.add(future)

        # A run that is stopping gets no result, not even a failure: it would take a step with it.
        def job() -> None:
            if self.stop_cause is None and not future.cancelled():
                future.set_result(work())
                self.unfinished.discard(future)

        self.jobs.put(job)
        return future

    def relay_messages(self, process: subprocess.Popen[bytes]) -> None:
        assert process.stderr is not None
        with process.stderr as messages:
            for line in messages:
                self.jobs.put(functools.partial(self.display.say, line.decode(errors="replace").rstrip("\n")))
        process.wait()
        if self.event_reader is not None:
            self.event_reader.join()
        self.jobs.put(None)

    @contextlib.contextmanager
    def listen(self) -> Iterator[str]:
        """In a folder that only this user can enter, since a connection brings code to run."""
        is_too_long = len(os.fsencode(tempfile.gettempdir())) > LONGEST_SOCKET_FOLDER
        with (
            tempfile.TemporaryDirectory(prefix="cohort-", dir="/tmp" if is_too_long else None) as folder,
            socket.socket(socket.AF_UNIX) as server,
        ):
            address = os.path.join(folder, "socket")
            server.settimeout(None)
            server.bind(address)
            server.listen(socket.SOMAXCONN)
            in_background(self.accept, server)
            try:
                yield address
            finally:
                # Closing alone would not wake the thread that accepts.
                with contextlib.suppress(OSError):
                    server.shutdown(socket.SHUT_RDWR)

    def accept(self, server: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while True:
                in_background(self.serve, server.accept()[0])

    def serve(self, connection: socket.socket) -> None:
        # A script's `socket.setdefaulttimeout` is meant for the network.
        connection.settimeout(None)
        # The trainer may hang up at any time.
        with (
            contextlib.suppress(OSError),
            connection,
            connection.makefile("rb") as incoming,
            connection.makefile("wb") as outgoing,
        ):
            greeting = json.loads(incoming.readline() or "{}")
            if "shim" in greeting:
                self.shims.serve(greeting, incoming, outgoing)
            elif "events" in greeting:
                self.event_reader = threading.current_thread()
                self.read_events(incoming, connection)

    def read_events(self, incoming: IO[bytes], connection: socket.socket) -> None:
        for line in incoming:
            if line.endswith(b"\n"):
                self.jobs.put(functools.partial(self.answer, json.loads(line), connection))

    def answer(self, event: Event, connection: socket.socket) -> None:
        is_stopping = self.stop_cause is not None
        # A run that is stopping waits for no answer, but it still writes a checkpoint.
        if is_stopping and event["event"] != "checkpoint":
            return
        answer = None
        if event["event"] == "error":
            self.error = event["message"]
        elif self.listener is not None:
            answer = self.listener(event)
        with contextlib.suppress(OSError):
            connection.sendall(json.dumps(answer).encode() + b"\n")


def in_background(work: Callable[..., None], *arguments: Any) -> None:
    threading.Thread(target=work, args=arguments, name="cohort", daemon=True).start()
