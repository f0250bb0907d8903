"""The `cohort` program, which does all the training and reads all the settings."""

import os
from importlib import metadata
from pathlib import Path

DISTRIBUTION = "cohort-rl"


class Error(Exception):
    """Why a run could not start or go on. If your own code raised an exception, that is its `__cause__`."""

    __module__ = "cohort"


def find_binary() -> Path:
    """The one that was installed with this package. PATH may lack it, or have another version."""
    if chosen := os.environ.get("COHORT_BIN"):
        return Path(chosen).absolute()
    # `pip install --target` puts it beside the package, and records another place.
    places = [Path(__file__).parents[1] / "bin" / "cohort"]
    for distribution in metadata.distributions(name=DISTRIBUTION):
        places += [Path(file.locate()) for file in distribution.files or [] if file.name == "cohort"]
    for place in places:
        if place.is_file():
            return place
    raise Error(f"the `cohort` program is missing. Install {DISTRIBUTION} again, or name it in COHORT_BIN")
