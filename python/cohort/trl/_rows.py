"""The rows of a data set that a TRL trainer is given."""

import itertools
import os
from collections.abc import Iterator, Sized
from typing import Any

from cohort._binary import Error
from cohort._inputs import Row, rows_of


def rows_to_use(dataset: Any, most_of_a_stream: int | None) -> Iterator[Row]:
    """A stream may have no end, so only the rows that the run will reach are read. `None` reads it all."""
    if isinstance(dataset, str | os.PathLike) or (
        isinstance(dataset, dict) and hasattr(dataset, "column_names")
    ):
        raise Error(
            f"a trainer takes one split of a data set, such as dataset['train'], not {type(dataset).__name__}"
        )
    rows = rows_of(dataset)
    if not isinstance(dataset, Sized) and most_of_a_stream is not None:
        if most_of_a_stream <= 0:
            raise Error("train_dataset has no length, so give max_steps")
        rows = itertools.islice(rows, most_of_a_stream)
    for row in rows:
        if "image" in row or "images" in row:
            raise Error("the data set has images, and Cohort trains on text alone")
        yield row
