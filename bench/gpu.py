"""Prove Cohort on an NVIDIA GPU, in at most 9 minutes. It needs no Rust, network or pretrained model.

Each stage is a file in gpu_stages/, and runs in a process of its own. A stage that fails or overruns is
recorded, the others still run, and the script then exits with 1. `--device cpu --shape small` rehearses it.
"""

import argparse
import importlib
import json
import multiprocessing
import os
import shutil
import signal
import sys
import tarfile
import time
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from gpu_stages.trial import FINDINGS, LOG, SCALES, Trial, write_json
from workloads import ROOT


@dataclass(frozen=True)
class Stage:
    # Its file in gpu_stages/.
    name: str
    # A stage may also use the seconds that earlier ones have left.
    seconds: int
    # Without these Python packages it is skipped.
    packages: tuple[str, ...] = ()


# The most valuable first. The seconds add up to 9 minutes.
STAGES = [
    Stage("learning", 45),
    Stage("steps", 60),
    Stage("gradient", 60),
    Stage("lengths", 90),
    Stage("families", 80),
    Stage("staleness", 60),
    Stage("trl", 85, packages=("trl", "datasets", "dill", "multiprocess")),
    Stage("doctor", 30),
    Stage("threads", 30),
]
# What goes into the archive. Rollouts and weights would make it too large to carry home.
ARCHIVED = ["*.log", "metrics.jsonl", "warnings.jsonl", "plan.json", "config.yaml"]
# A checkpoint of 1.5B parameters takes 19 GB, which a slow disk would not write in time.
MEMORY_FOLDER = Path("/dev/shm")
SCRATCH_BYTES = 40e9


def parse_options() -> argparse.Namespace:
    names = [stage.name for stage in STAGES]
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, required=True, help="the folder for results.json and logs.tar.gz")
    add("--cohort", type=Path, default=ROOT / "target/release/cohort", help="default: %(default)s")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="default: %(default)s")
    add("--shape", choices=SCALES, default="Qwen2.5-1.5B", help="default: %(default)s")
    add("--only", nargs="+", choices=names, default=names, help="default: all")
    add("--time-factor", type=float, default=1, help="multiplies the time limits, for a slower machine")
    add(
        "--limits",
        nargs=2,
        type=float,
        metavar=("TFLOP/S", "TB/S"),
        help="the device's bf16 peak and bandwidth",
    )
    options = parser.parse_args()
    options.cohort = options.cohort.absolute()
    if not (options.cohort.is_file() and os.access(options.cohort, os.X_OK)):
        parser.error(f"{options.cohort} is no program: run `cargo build --release`, or pass --cohort")
    return options


def describe_setup(options: argparse.Namespace) -> dict[str, Any]:
    installed = [name for name in ("torch", "transformers", "trl") if find_spec(name)]
    return {
        "device": options.device,
        "shape": options.shape,
        "cores": os.cpu_count(),
        "packages": {name: metadata.version(name) for name in installed},
    }


def scratch_parent() -> Path | None:
    has_room = MEMORY_FOLDER.is_dir() and shutil.disk_usage(MEMORY_FOLDER).free > SCRATCH_BYTES
    return MEMORY_FOLDER if has_room else None


def enter_stage(name: str, trial: Trial) -> None:
    """In the stage's process, which leads a group so that all it starts can be ended with it."""
    os.setsid()
    log = os.open(trial.folder / LOG, os.O_WRONLY | os.O_APPEND)
    os.dup2(log, sys.stdout.fileno())
    os.dup2(log, sys.stderr.fileno())
    os.environ |= {"PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1", "TQDM_DISABLE": "1"}
    importlib.import_module(f"gpu_stages.{name}").run(trial)


def run_stage(name: str, trial: Trial) -> dict[str, Any]:
    start = time.monotonic()
    process = multiprocessing.get_context("fork").Process(target=enter_stage, args=(name, trial))
    process.start()
    assert process.pid
    try:
        process.join(trial.seconds_left())
        status = process.exitcode
    finally:
        process.kill()
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    findings = json.loads((trial.folder / FINDINGS).read_text())
    result: dict[str, Any] = {"status": "passed", "seconds": round(time.monotonic() - start, 1)} | findings
    if status is None:
        result["faults"].append("it ran out of time")
    elif status:
        result["faults"].append(f"it ended with status {status}")
    if result["faults"]:
        result["status"] = "overran" if status is None else "failed"
        result["end_of_log"] = trial.log().splitlines()[-12:]
    return result


def archive(folder: Path, kept: Path, out: Path) -> None:
    """Moves a stage's small files into `kept` and packs that anew. The rest of its folder is deleted."""
    for file in [file for pattern in ARCHIVED for file in folder.rglob(pattern)]:
        file_kept = kept / file.relative_to(folder.parent)
        file_kept.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(file, file_kept)
    shutil.rmtree(folder, ignore_errors=True)
    with tarfile.open(out / "logs.tar.gz", "w:gz") as packed:
        packed.add(kept, "logs")


def show(name: str, result: dict[str, Any]) -> None:
    lines = [f"{name}: {result['status']}" + (f" in {result['seconds']} s" if "seconds" in result else "")]
    lines += [f"{figure}: {value}" for figure, value in result.get("figures", {}).items()]
    for figure, target in result.get("targets", {}).items():
        lines.append(f"target for {figure}: {target['least']}, {'met' if target['is_met'] else 'MISSED'}")
    lines += [f"missing package: {package}" for package in result.get("missing", [])]
    lines += [f"FAULT: {fault}" for fault in result.get("faults", [])]
    lines += [f"| {line[:200]}" for line in result.get("end_of_log", [])]
    print(*lines, sep="\n  ", flush=True)


def run_stages(options: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    stages = [stage for stage in STAGES if stage.name in options.only]
    results: dict[str, Any] = {stage.name: {"status": "not run"} for stage in stages}
    for stage in stages:
        if missing := [package for package in stage.packages if not find_spec(package)]:
            results[stage.name] = {"status": "skipped", "missing": missing}
            show(stage.name, results[stage.name])
    report = describe_setup(options) | {"stages": results}
    write_json(options.out / "results.json", report)

    deadline = time.monotonic()
    for stage in stages:
        deadline += stage.seconds * options.time_factor
        if results[stage.name]["status"] == "skipped":
            continue
        trial = Trial(options, scratch / stage.name, scratch / "models", deadline, earlier=results)
        results[stage.name] = run_stage(stage.name, trial)
        write_json(options.out / "results.json", report)
        archive(trial.folder, scratch / "kept", options.out)
        show(stage.name, results[stage.name])
    return results


def main() -> None:
    options = parse_options()
    options.out.mkdir(parents=True, exist_ok=True)
    # So that the running stage is ended too, and the scratch folder removed.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with TemporaryDirectory(dir=scratch_parent()) as scratch:
        results = run_stages(options, Path(scratch))
    print("; ".join(f"{name} {result['status']}" for name, result in results.items()))
    sys.exit(int(any(result["status"] not in ("passed", "skipped") for result in results.values())))


if __name__ == "__main__":
    main()
