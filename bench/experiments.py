"""Run experiments of docs/results.md, and print their tables.

Each run's result is stored in bench/results, so this can be stopped at any time and started again.
"""

import argparse
import os

from study.binary import Code
from study.laboratory import Laboratory
from study.plan import EXPERIMENTS, every_preset
from study.store import Store
from study.tables import print_experiment
from study.training import Trainer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=[*EXPERIMENTS, "presets"])
    parser.add_argument("--commit", help="use Cohort as it was at this commit; default: the checkout")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="runs at once; default: %(default)s")
    options = parser.parse_args()

    trainer = Trainer(Code.at(options.commit))
    laboratory = Laboratory(Store(trainer), options.jobs)
    for name in options.names:
        print(f"\n## {name}", flush=True)
        if name == "presets":
            listing = trainer.run("algorithms").output.splitlines()
            experiment = every_preset([line.split()[0] for line in listing])
        else:
            experiment = EXPERIMENTS[name]
        print_experiment(experiment, laboratory.run(experiment))


if __name__ == "__main__":
    main()
