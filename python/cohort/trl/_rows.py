"""The rows of a data set that a TRL trainer is given."""

import itertools
import os
from collections.abc import Iterator, Mapping, Sized
from typing import Any

from cohort._binary import Error
from cohort._inputs import Row, rows_of
from cohort.trl._media import refuse_media


def rows_to_use(dataset: Any, name: str, most_of_a_stream: int | None) -> Iterator[Row]:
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
    for number, row in enumerate(rows):
        if isinstance(row, Mapping):
            refuse_media(row, f"row {number} of {name}")
        yield row


def named_test_sets(eval_dataset: Any) -> Mapping[str, Any]:
    if eval_dataset is None:
        return {}
    return eval_dataset if isinstance(eval_dataset, Mapping) else {"test": eval_dataset}


def check_rows(train_dataset: Any, eval_dataset: Any) -> None:
    """Raises now what reading them for a run would. A stream is left alone, since reading may use it up."""
    for name, dataset in [("train", train_dataset), *named_test_sets(eval_dataset).items()]:
        if isinstance(dataset, Sized):
            for _ in rows_to_use(dataset, name, None):
                pass
