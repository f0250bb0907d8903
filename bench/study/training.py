"""Describes a run by everything that decides its outcome, and makes what it starts from."""

import fcntl
import inspect
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any

from .binary import Code, digest

# A value is one that Cohort takes, or an instance of one of the five classes below, which stands for a path.
Settings = Mapping[str, Any]


@dataclass(frozen=True)
class Training:
    """As a value, the folder of this run."""

    recipe: str
    settings: Settings = field(default_factory=dict)

    def __or__(self, changes: Settings) -> "Training":
        return Training(self.recipe, {**self.settings, **changes})


@dataclass(frozen=True)
class Replies:
    """The `eval.results` of `cohort eval`."""

    recipe: str
    settings: Settings


@dataclass(frozen=True)
class Data:
    """A JSON Lines file, of the rows that `rows(**arguments)` gives."""

    rows: Callable[..., Iterator[dict[str, Any]]]
    arguments: Settings = field(default_factory=dict)


@dataclass(frozen=True)
class PythonClass:
    definition: type


@dataclass(frozen=True)
class Given:
    """Data that the user brings: a file, or a folder of which the files that match `pattern` count."""

    path: Path
    pattern: str | None = None

    def content_digest(self) -> str:
        files = sorted(self.path.glob(self.pattern)) if self.pattern else [self.path]
        if not (files and files[0].is_file()):
            sys.exit(
                f"there is no {self.path / (self.pattern or '')}; docs/results.md says what data is needed"
            )
        return digest(b"".join(file.read_bytes() for file in files))


def file_digest(definition: Callable[..., Any]) -> str:
    return digest(Path(inspect.getfile(definition)).read_bytes())


def describe(value: Any) -> Any:
    """As JSON, and without a path of this machine. Python code is described by the text of its file."""
    match value:
        case Training(recipe, settings):
            return {"recipe": recipe, **describe(settings)}
        case Replies(recipe, settings):
            return {"replies": recipe, **describe(settings)}
        case Data(rows, arguments):
            return {"rows": rows.__name__, "file": file_digest(rows), **describe(arguments)}
        case PythonClass(definition):
            return {"class": definition.__name__, "file": file_digest(definition)}
        case Given():
            return {"content": value.content_digest()}
        case Mapping():
            return {name: describe(value[name]) for name in sorted(value)}
        case list():
            return [describe(item) for item in value]
    return value


@contextmanager
def reserved(path: Path) -> Iterator[None]:
    """Makes other threads and processes wait, instead of making `path` a second time."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@dataclass(frozen=True)
class Finished:
    output: str
    cpu_seconds: float


class Trainer:
    """Runs Cohort. What later runs start from is kept beside the binary, each thing under its key."""

    def __init__(self, code: Code) -> None:
        self.code = code

    def key(self, description: Any, seed: int) -> str:
        return digest(json.dumps([self.code.key, describe(description), seed]).encode())

    def run(self, *arguments: str | Path) -> Finished:
        with reserved(self.code.binary):
            if not self.code.binary.exists():
                self.code.build()
        with TemporaryFile("w+") as output, TemporaryFile("w+") as log:
            child = subprocess.Popen([self.code.binary, *arguments], stdout=output, stderr=log)
            _, status, usage = os.wait4(child.pid, 0)
            child.returncode = os.waitstatus_to_exitcode(status)
            output.seek(0)
            log.seek(0)
            if child.returncode:
                raise RuntimeError(f"{child.args!r} failed:\n{''.join(log.readlines()[-10:])}")
            return Finished(output.read(), usage.ru_utime + usage.ru_stime)

    def arguments(self, settings: Settings, seed: int) -> list[str]:
        # Sorted, as in the key. That also puts a section before the settings in it.
        values = {name: self.resolve(settings[name], seed) for name in sorted(settings)}
        values |= {"seed": seed, "python": sys.executable}
        return [
            f"{name}={value if isinstance(value, str) else json.dumps(value)}"
            for name, value in values.items()
        ]

    def resolve(self, value: Any, seed: int) -> Any:
        match value:
            case Training():
                return str(self.trained(value, seed))
            case Replies() | Data():
                return str(self.written(value, seed))
            case PythonClass(definition):
                return f"{inspect.getfile(definition)}:{definition.__name__}"
            case Given(path):
                return str(path.resolve())
        return value

    def train(self, training: Training, seed: int, folder: Path) -> Finished:
        """Goes on from a checkpoint, if `folder` has one."""
        return self.run(
            "train", training.recipe, *self.arguments(training.settings, seed), "--resume", folder
        )

    def trained(self, training: Training, seed: int) -> Path:
        folder = self.code.binary.with_name(self.key(training, seed))
        status = folder / "status.json"
        with reserved(folder):
            if not status.exists() or json.loads(status.read_text())["state"] != "finished":
                self.train(training, seed, folder)
        return folder

    def written(self, file: Replies | Data, seed: int) -> Path:
        path = self.code.binary.with_name(f"{self.key(file, seed)}.jsonl")
        with reserved(path):
            if not path.exists():
                with TemporaryDirectory(dir=path.parent) as folder:
                    self.write(file, seed, Path(folder, path.name))
                    Path(folder, path.name).replace(path)
        return path

    def write(self, file: Replies | Data, seed: int, path: Path) -> None:
        match file:
            case Replies(recipe, settings):
                self.run("eval", recipe, *self.arguments(settings, seed), f"eval.results={path}")
            case Data(rows, arguments):
                values = {name: self.resolve(value, seed) for name, value in arguments.items()}
                path.write_text("".join(json.dumps(row) + "\n" for row in rows(**values)))
