"""Makes room for a run in a folder that holds an earlier one, as when a cell is run again."""

import contextlib
import fcntl
import itertools
import os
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
    "tensorboard",
    "wandb",
    "metrics.jsonl",
    "rollouts.jsonl",
    "evaluations.jsonl",
    "warnings.jsonl",
]
# What `cohort.trl` may have put beside them.
OF_TRL = (
    "*.safetensors *.safetensors.index.json config.json generation_config.json adapter_config.json "
    "base_checksum.json tokenizer*.json special_tokens_map.json added_tokens.json chat_template.jinja "
    f"checkpoint-* *_results.json {TRAINER_STATE}"
).split()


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
def room_in(folder: Path, display: Display) -> Iterator[None]:
    """If the new run leaves nothing, as when its settings are refused, the earlier one comes back."""
    if not holds_run(folder):
        yield
        return
    folder = Path(os.path.abspath(folder))
    check_is_idle(folder)
    # Beside the working directory may be no place to write.
    parent = folder if Path.cwd().is_relative_to(folder) else folder.parent
    names = (parent / f"{folder.name}-earlier-{number}" for number in itertools.count(1))
    aside = next(name for name in names if not name.exists())
    aside.mkdir()
    move_run(folder, aside)
    display.say(f"note: the earlier run in {folder} is now in {aside}")
    try:
        yield
    finally:
        if not holds_run(folder):
            move_run(aside, folder)
            aside.rmdir()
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


def move_run(source: Path, target: Path) -> None:
    patterns = RUN_FILES + (OF_TRL if (source / TRAINER_STATE).exists() else [])
    names = {path.name for pattern in patterns for path in source.glob(pattern)}
    for name in names:
        (source / name).rename(target / name)
    for place in list(Place.live):
        if place.path.is_relative_to(source):
            inside = place.path.relative_to(source)
            if not inside.parts or inside.parts[0] in names:
                place.path = target / inside
