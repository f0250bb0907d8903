"""The trackers, through their own readers."""

import subprocess
import sys

import pytest
from driver import BINARY, TINY_MODELS, cohort, train
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

TINY = [
    *[f"model={TINY_MODELS / 'qwen2'}", "data.train=builtin:arithmetic", "data.test=builtin:arithmetic"],
    *["reward=[number, length]", "rollout.prompts=2", "rollout.max_tokens=6", "eval.limit=4", "steps=3"],
]


def test_tensorboard_reads_every_series_once_after_a_resume(tmp_path):
    run = train(tmp_path, *TINY, "save.every=3")
    cohort("train", "--resume", str(run.folder), "steps=5")
    events, lines = EventAccumulator(str(run.folder / "tensorboard")).Reload(), run.lines("metrics.jsonl")
    names = {name for line in lines for name, value in line.items() if isinstance(value, int | float)}
    for name in names - {"step"}:
        expected = [(line["step"], pytest.approx(line[name])) for line in lines if line.get(name) is not None]
        assert [(event.step, event.value) for event in events.Scalars(name)] == expected
    assert len(events.Scalars("rewards/length")) == 5


def test_wandb_gets_the_run_and_its_failure_stops_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    run = train(tmp_path, *TINY, "report_to=wandb")
    (record,) = run.folder.glob("wandb/offline-run-*/*.wandb")
    for word in ["eval_accuracy", "rewards/length", "rollout.max_tokens", repr(run.steps()[-1]["seconds"])]:
        assert word.encode() in record.read_bytes()

    monkeypatch.setenv("WANDB_MODE", "no such mode")
    command = [
        BINARY,
        "train",
        *TINY,
        "report_to=wandb",
        f"python={sys.executable}",
        f"output={tmp_path}/other",
    ]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "goes on without wandb" in done.stderr
