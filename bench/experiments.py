"""Run experiments of docs/results.md, and print their tables.

Each run's result is stored in bench/results, so this can be stopped at any time and started again.
"""

import argparse
import os
from pathlib import Path

from study.binary import Code
from study.laboratory import Laboratory
from study.papers import PAPERS, long_run
from study.plan import EXPERIMENTS, every_preset
from study.store import Store
from study.tables import print_experiment, print_long_run
from study.training import Trainer


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=[*EXPERIMENTS, "presets", *PAPERS])
    parser.add_argument("--commit", help="use Cohort as it was at this commit; default: the checkout")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="runs at once; default: %(default)s")
    parser.add_argument("--gsm8k", type=Path, help="a folder with train.jsonl and test.jsonl")
    parser.add_argument("--alfworld", type=Path, help="a folder with the games of valid_train and valid_seen")
    options = parser.parse_args()
    for name in PAPERS:
        if name in options.names and getattr(options, name) is None:
            parser.error(f"the experiment {name} needs its data: pass --{name} FOLDER")
    return options


def main() -> None:
    options = read_options()
    trainer = Trainer(Code.at(options.commit))
    store = Store(trainer)
    laboratory = Laboratory(store, options.jobs)
    for name in options.names:
        print(f"\n## {name}", flush=True)
        if name in PAPERS:
            print_long_run(long_run(store, name, getattr(options, name)))
            continue
        if name == "presets":
            listing = trainer.run("algorithms").output.splitlines()
            experiment = every_preset([line.split()[0] for line in listing])
        else:
            experiment = EXPERIMENTS[name]
        print_experiment(experiment, laboratory.run(experiment))


if __name__ == "__main__":
    main()
