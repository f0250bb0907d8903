"""Checkpoints under TRL's names: `checkpoint-N`, after that many updates, is a link to one of the run's."""

import contextlib
import os
from pathlib import Path
from typing import Any

from cohort._binary import Error
from cohort._earlier_run import Place, holds_run

CHECKPOINTS = "checkpoints"


def link(folder: Path, step: int, global_step: int) -> None:
    """So that `get_last_checkpoint` finds it."""
    for other in folder.glob("checkpoint-*"):
        if other.is_symlink() and not other.exists():
            other.unlink()
    # Some file systems have no links, and there a run is resumed with `resume_from_checkpoint=True`.
    with contextlib.suppress(OSError):
        (folder / f"checkpoint-{global_step}").symlink_to(Path(CHECKPOINTS, f"step-{step}"))


def steps_saved(folder: Path) -> list[int]:
    return [int(path.name.removeprefix("step-")) for path in (folder / CHECKPOINTS).glob("step-[0-9]*")]


def run_of(checkpoint: Path) -> Path:
    return checkpoint.parents[1] if checkpoint.parent.name == CHECKPOINTS else checkpoint


def origin(folder: Path, resume_from_checkpoint: Any) -> Place | None:
    """The checkpoint that a new run must branch off, or `None` if the run in `folder` itself goes on."""
    latest = max(steps_saved(folder), default=None) if holds_run(folder) else None
    if resume_from_checkpoint is True:
        if latest is None:
            raise Error(f"there is no checkpoint of Cohort's in {folder} to resume from")
        return None
    checkpoint = Path(os.path.realpath(resume_from_checkpoint))
    if checkpoint in (folder.resolve(), (folder / CHECKPOINTS / f"step-{latest}").resolve()):
        return origin(folder, True)
    if not (checkpoint / "manifest.json").is_file() and not holds_run(checkpoint):
        raise Error(
            f"{resume_from_checkpoint} is no checkpoint of Cohort's. To start from the weights of one "
            "that TRL wrote, give it as the model"
        )
    return Place(checkpoint)
