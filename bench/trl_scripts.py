"""Runs the scripts of examples/trl under TRL and under Cohort, with only the import changed.

python bench/trl_scripts.py [--gsm8k FOLDER] [--trl-seeds N] [SCRIPT ...]

Unless scripts are named, it then times the same run from Python and from the command line.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT / "python"), str(ROOT / "checks")]
os.environ.setdefault("COHORT_BIN", str(ROOT / "target/release/cohort"))

from scripts import SCRIPTS, SMALL_MODEL, TOOL_MODEL, source_of  # noqa: E402

import cohort  # noqa: E402

RESULTS = ROOT / "bench/results"
COHORT_SEEDS = 4
WINDOW = 4
ENDING = "\nimport json\njson.dump(trainer.state.log_history, open('history.json', 'w'))\n"


def tool_user(folder: Path) -> str:
    """SmolLM2 with a template for tools, and just enough examples to call one at times."""
    from tool_caller import TEMPLATE, demonstration

    def multiply(a: int, b: int) -> int:
        """Multiplies two numbers.

        Args:
            a: The first.
            b: The second.
        """
        return a * b

    draw = random.Random(1)
    pairs = [(draw.randint(100, 999), draw.randint(10, 99)) for _ in range(24)]
    rows = [
        demonstration(f"What is {a} * {b}?", multiply, {"a": a, "b": b}, f"It is {a * b}.") for a, b in pairs
    ]
    # In every other example the model guesses, so that RL has something to teach.
    for row in rows[::2]:
        row["messages"][1:] = [{"role": "assistant", "content": f"It is {draw.randint(1000, 99999)}."}]
    settings: dict[str, Any] = {"rollout": {"prompts": 2}, "optimizer": {"lr": 2e-4}, "save": {"every": 0}}
    run = cohort.train(
        model=SMALL_MODEL, algorithm="sft", data=rows, chat_template=TEMPLATE, output=folder, **settings
    )
    return str(run.model)


def measure(script: str, package: str, seed: int, names: dict[str, str]) -> dict[str, Any]:
    source = source_of(
        script, {**names, "from cohort.trl": f"from {package}", "bf16=False": f"bf16=False, seed={seed}"}
    )
    with tempfile.TemporaryDirectory() as folder:
        started = time.monotonic()
        environment = {**os.environ, "PYTHONPATH": str(ROOT / "python")}
        subprocess.run([sys.executable, "-c", source + ENDING], cwd=folder, env=environment, check=True)
        seconds = time.monotonic() - started
        history = json.loads(Path(folder, "history.json").read_text())
    return {"seconds": seconds, "rewards": [line["reward"] for line in history if "reward" in line]}


def compare_step_times(folder: Path) -> None:
    """The same run three times each way, whole: the logs would leave out any wait between steps."""
    from scoring import dense

    settings = ["quickstart", "data.test=null", "save.every=0", "steps=6"]

    def by_command(output: Path) -> None:
        words = [*settings, f"reward={ROOT / 'bench/scoring.py'}:dense", f"output={output}"]
        subprocess.run([os.environ["COHORT_BIN"], "train", *words], check=True, capture_output=True)

    def from_python(output: Path) -> None:
        cohort.train(
            "quickstart", data={"test": None}, save={"every": 0}, steps=6, reward=dense, output=output
        )

    seconds: dict[str, list[float]] = {}
    for repeat in range(3):
        for way in (by_command, from_python):
            started = time.monotonic()
            way(folder / f"{way.__name__}-{repeat}")
            seconds.setdefault(way.__name__, []).append(time.monotonic() - started)
    for name, times in seconds.items():
        print(f"| {name} | {spread(times)} s |")


def spread(values: list[float]) -> str:
    return f"{statistics.fmean(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scripts", nargs="*", default=SCRIPTS)
    parser.add_argument("--gsm8k", help="a folder with its Parquet files, in place of the hub")
    parser.add_argument("--trl-seeds", type=int, default=1, help="each takes up to a quarter of an hour")
    arguments = parser.parse_args()
    seeds = {"cohort.trl": COHORT_SEEDS, "trl": arguments.trl_seeds}
    with tempfile.TemporaryDirectory() as scratch:
        names = {'"openai/gsm8k", "main"': repr(os.path.abspath(arguments.gsm8k))} if arguments.gsm8k else {}
        for script in arguments.scripts:
            # A result that is there is kept, so that the runs can be made in several sittings.
            path = RESULTS / f"script-{Path(script).stem}.json"
            results = json.loads(path.read_text()) if path.exists() else {package: [] for package in seeds}
            for package, count in seeds.items():
                for seed in range(len(results[package]), count):
                    if script == "tool_user.py" and TOOL_MODEL not in names:
                        names[TOOL_MODEL] = tool_user(Path(scratch))
                    results[package].append(measure(script, package, seed, names))
                    path.write_text(json.dumps(results) + "\n")
            for package, runs in results.items():
                first = spread([statistics.fmean(run["rewards"][:WINDOW]) for run in runs])
                last = spread([statistics.fmean(run["rewards"][-WINDOW:]) for run in runs])
                seconds = statistics.median(run["seconds"] for run in runs)
                print(f"| {script} | {package} | {first} | {last} | {seconds:.0f} s |", flush=True)
        if arguments.scripts == SCRIPTS:
            compare_step_times(Path(scratch))


if __name__ == "__main__":
    main()
