"""Rehearses bench/gpu.py, which seldom gets a GPU and so must not fail there for reasons of its own."""

import json
import os
import subprocess
import sys
import tarfile
from dataclasses import dataclass

import psutil
import pytest
from driver import BINARY, ROOT

EMULATOR = BINARY.with_name("cohort-emulator")
STAGES = ["learning", "steps", "gradient", "lengths", "families", "staleness", "trl", "doctor", "threads"]

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Cohort's GPU backend needs Linux")


@dataclass(frozen=True)
class Outcome:
    status: int
    stages: dict
    archived: list[str]

    @property
    def statuses(self):
        return {name: stage["status"] for name, stage in self.stages.items()}


def bench(folder, *options, script='exec "$COHORT" "$@"', time_factor=20, variables=None):
    """`script` stands in for the binary."""
    stand_in, out = folder / "cohort", folder / "out"
    stand_in.write_text(f"#!/bin/sh\n{script}\n")
    stand_in.chmod(0o755)
    command = [sys.executable, ROOT / "bench/gpu.py", "--out", out, "--cohort", stand_in]
    command += ["--device", "cpu", "--shape", "small", "--time-factor", str(time_factor), *options]
    # PyTorch's threads only get in each other's way on so small a model.
    environment = os.environ | {"COHORT": str(BINARY), "OMP_NUM_THREADS": "1"} | (variables or {})
    status = subprocess.call(command, env=environment, cwd=folder)
    with tarfile.open(out / "logs.tar.gz") as archive:
        return Outcome(status, json.loads((out / "results.json").read_text())["stages"], archive.getnames())


@pytest.mark.long
def test_every_stage_passes_on_the_cpu(tmp_path):
    pytest.importorskip("trl")
    outcome = bench(tmp_path, "--limits", "0.2", "0.04")
    assert outcome.statuses == dict.fromkeys(STAGES, "passed")
    assert outcome.status == 0
    assert {file.name for file in (tmp_path / "out").iterdir()} == {"results.json", "logs.tar.gz"}
    kept = {"logs/doctor/stage.log", "logs/steps/run/metrics.jsonl", "logs/lengths/run/plan.json"}
    assert kept <= set(outcome.archived)
    targets = {name for stage in outcome.stages.values() for name in stage["targets"]}
    assert len(targets) == 5
    for generation in ["generate", "continuous_batching"]:
        assert isinstance(outcome.stages["trl"]["figures"][f"seconds_with_{generation}"], float)


@pytest.mark.skipif(not EMULATOR.exists(), reason="needs `cargo build --workspace --bins`, and g++")
def test_a_model_learns_on_the_emulated_gpu(tmp_path):
    outcome = bench(
        tmp_path, "--device", "cuda", "--only", "learning", script=f'exec {EMULATOR} "$COHORT" "$@"'
    )
    assert outcome.statuses == {"learning": "passed"}
    assert outcome.status == 0


def test_broken_stages_are_recorded_and_leave_the_others_figures(tmp_path):
    script = """
    case "$*" in
      */learning/lora*) exec "$COHORT" "$@" optimizer.lr=0 ;;
      */steps/*) echo "broken on purpose" >&2; exit 3 ;;
      */gradient/*) exec "$COHORT" "$@" algorithm.entropy_coef=20 ;;
      *--resume*) rm -r "$(echo "$*" | sed 's/.*--resume //')/checkpoints" ;;
    esac
    exec "$COHORT" "$@"
    """
    outcome = bench(tmp_path, "--only", *STAGES[:4], "threads", script=script)
    assert outcome.statuses == dict.fromkeys(STAGES[:4], "failed") | {"threads": "passed"}
    assert outcome.status == 1
    learning, steps, gradient, lengths, threads = outcome.stages.values()
    assert [fault.split(":")[0] for fault in learning["faults"]] == ["lora"]
    assert learning["figures"]["all_weights_last_reward"] > 0.5
    assert "broken on purpose" in steps["end_of_log"]
    assert "off by more than rounding" in gradient["faults"][-1]
    assert lengths["figures"]["planned_gb"] > 0
    assert threads["figures"]["seconds_on_2"] > 0


def test_a_stage_that_hangs_is_ended_with_all_that_it_started(tmp_path):
    # A package that Python is told is absent.
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['dill'] = None")
    outcome = bench(
        tmp_path,
        *["--only", "trl", "doctor"],
        script="sleep 600 & echo $! >sleeper; wait",
        time_factor=0.03,
        variables={"PYTHONPATH": str(tmp_path)},
    )
    assert outcome.statuses == {"trl": "skipped", "doctor": "overran"}
    assert "dill" in outcome.stages["trl"]["missing"]
    assert outcome.status == 1
    sleeper = int((tmp_path / "sleeper").read_text())
    assert not psutil.pid_exists(sleeper) or psutil.Process(sleeper).status() == psutil.STATUS_ZOMBIE
