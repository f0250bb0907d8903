"""Makes room for a run in a folder that holds an earlier one, as when a cell is run again."""

import contextlib
import fcntl
import itertools
import os
import shutil
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar

from cohort._binary import Error
from cohort._display import Display

MARK = "# The settings of the Cohort run in this folder."
TRAINER_STATE = "trainer_state.json"
# What a run writes. The rest of the folder is the user's, or is in `inputs/`, which both runs may read.
RUN_FILES = [
    "config.yaml",
    "plan.json",
    "model",
    "best",
    "adapter",
    "checkpoints",
    "report.html",
    "status.json",
    "tensorboard",
    "wandb",
    "metrics.jsonl",
    "rollouts.jsonl",
    "evaluations.jsonl",
    "warnings.jsonl",
]
# What TRL's trainers put beside them, or in a folder of their own run.
TRL_FILES = ["checkpoint-*", "*_results.json", TRAINER_STATE]
# What `save_model` writes. It stays, since a script may start from it again.
SAVED_MODEL = ["*.safetensors", "*.safetensors.index.json", "*config.json", "*token*.json", "*.jinja"]


class Place:
    """A path that stays right when the run that it leads into is moved."""

    live: ClassVar[weakref.WeakSet["Place"]] = weakref.WeakSet()

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(os.path.abspath(path))
        self.live.add(self)

    def __fspath__(self) -> str:
        return str(self.path)


def holds_run(folder: Path) -> bool:
    config = folder / "config.yaml"
    return config.is_file() and config.read_bytes().startswith(MARK.encode())


@contextlib.contextmanager
def room_in(folder: Path, display: Display, is_for_trl: bool = False) -> Iterator[None]:
    """If the new run leaves nothing, as when its settings are refused, the earlier one comes back."""
    folder = Path(os.path.abspath(folder))
    has_trls_run = is_for_trl and bool(matching(folder, [f"checkpoint-*/{TRAINER_STATE}"]))
    if not holds_run(folder) and not has_trls_run:
        yield
        return
    check_is_idle(folder)
    # Beside the working directory may be no place to write.
    parent = folder if Path.cwd().is_relative_to(folder) else folder.parent
    names = (parent / f"{folder.name}-earlier-{number}" for number in itertools.count(1))
    aside = next(name for name in names if not name.exists())
    aside.mkdir()
    moved = matching(folder, RUN_FILES) if holds_run(folder) else set()
    # The new run may start from the saved model, and needs it unchanged after the next `save_model`.
    if (folder / TRAINER_STATE).exists() or has_trls_run:
        if any(place.path == folder for place in list(Place.live)):
            for name in matching(folder, SAVED_MODEL):
                shutil.copyfile(folder / name, aside / name)
        moved |= matching(folder, TRL_FILES)
    move(moved, folder, aside)
    display.say(f"note: the earlier run in {folder} is now in {aside}")
    try:
        yield
    finally:
        if not holds_run(folder):
            move(moved, aside, folder)
            shutil.rmtree(aside)
            display.say(f"note: the earlier run is back in {folder}")


def check_is_idle(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise Error(f"{folder} is in use by a run that is still going") from None
    except OSError:
        pass  # The file system has no locks.
    finally:
        os.close(descriptor)


def move(names: set[str], source: Path, target: Path) -> None:
    for name in names:
        (source / name).rename(target / name)
    for place in list(Place.live):
        if place.path.is_relative_to(source):
            inside = place.path.relative_to(source)
            if not inside.parts or inside.parts[0] in names:
                place.path = target / inside


def matching(folder: Path, patterns: list[str]) -> set[str]:
    return {path.name for pattern in patterns for path in folder.glob(pattern)}
