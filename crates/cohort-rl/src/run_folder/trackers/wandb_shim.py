"""Passes a run's metrics on to Weights & Biases, whose own environment variables apply."""

from __future__ import annotations

import os
import uuid
from pathlib import Path
from typing import Any

from cohort_child import HOST, Channel, MisuseError, Row, failure, missing_module


def begin(run: Row) -> Any:
    try:
        import wandb
    except ImportError:
        raise MisuseError(missing_module("wandb")) from None
    folder = Path(run["folder"]).absolute()
    # A resumed run goes on under its first id.
    stored = folder / "wandb" / "id"
    if not stored.exists():
        stored.parent.mkdir(exist_ok=True)
        stored.write_text(os.environ.get("WANDB_RUN_ID", uuid.uuid4().hex))
    tracked = wandb.init(
        project=os.environ.get("WANDB_PROJECT", "cohort"),
        name=os.environ.get("WANDB_NAME", folder.name),
        id=stored.read_text(),
        resume="allow",
        dir=folder,
        config=run["config"],
    )
    tracked.define_metric("*", step_metric="step")
    return tracked


channel = Channel(*HOST.connect())
try:
    messages = iter(channel)
    tracked = begin(next(messages))
    for message in messages:
        tracked.log({"step": message["step"], **message["figures"]})
    tracked.finish()
    channel.send({})
except BaseException as error:
    channel.send(failure(error))
