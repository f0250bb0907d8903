"""Data and models that exist only in memory, as files that the trainer can read.

They stay beside the run, since it is resumed and evaluated from them. Each lies in a folder named after its
content, so running a script again adds nothing.
"""

import hashlib
import json
import math
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sized
from datetime import date, time
from decimal import Decimal
from pathlib import Path
from typing import Any

from cohort._binary import Error

Row = Mapping[str, Any]
INPUTS = "inputs"


class Inputs:
    def __init__(self, beside: Path) -> None:
        self.folder = beside.absolute() / INPUTS

    def store(self, fill: Callable[[Path], None]) -> Path:
        self.folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=self.folder) as scratch:
            new = Path(scratch, "new")
            new.mkdir()
            fill(new)
            place = self.folder / digest(new)
            try:
                new.rename(place)
            except OSError:
                if not place.is_dir():
                    raise
        return place

    def store_rows(self, name: str, rows: Iterable[Row]) -> Path:
        """`name` becomes the file's, by which messages and a test set's metrics go."""
        file_name = f"{name.replace('/', '_')}.jsonl"

        def write(folder: Path) -> None:
            with (folder / file_name).open("w", encoding="ascii") as file:
                for number, row in enumerate(rows):
                    file.write(json.dumps(plain_row(row, f"row {number} of {name}")) + "\n")

        return self.store(write) / file_name


def digest(folder: Path) -> str:
    summary = hashlib.sha256()
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        summary.update(f"{path.relative_to(folder)} {path.stat().st_size} ".encode())
        with path.open("rb") as file:
            while chunk := file.read(1 << 20):
                summary.update(chunk)
    return summary.hexdigest()[:16]


def rows_of(data: Any) -> Iterable[Row]:
    """Of a list of dicts, a dict of columns, a `datasets` object, or a table of pandas, Polars or Arrow."""
    if isinstance(data, Mapping):
        return rows_of_columns(data)
    if hasattr(data, "iloc"):
        # A named index, as `groupby` leaves, is a column to the user.
        has_named_index = any(name is not None and name not in data for name in data.index.names)
        data = data.reset_index() if has_named_index else data
        rows: Iterable[Row] = data.astype(object).where(data.notna(), None).to_dict("records")
    elif hasattr(data, "to_dicts"):
        rows = data.to_dicts()
    elif hasattr(data, "to_pylist"):
        rows = data.to_pylist()
    elif hasattr(data, "set_format") and data.format["type"] != "custom":
        # Formatted for pandas or Arrow, it would yield tables.
        rows = data.with_format(None)
    elif isinstance(data, Iterable):
        rows = data
    else:
        raise Error(f"data is a path, a list of dicts, a data frame or a data set, not {type(data).__name__}")
    return rows


def rows_of_columns(columns: Mapping[str, Any]) -> Iterable[Row]:
    lengths = {
        name: len(column) if isinstance(column, Sized) and not isinstance(column, str) else None
        for name, column in columns.items()
    }
    if len(set(lengths.values())) != 1 or None in lengths.values():
        raise Error(f"a dict of columns needs a list of one length in each, but their lengths are {lengths}")
    return (dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True))


def plain_row(row: Any, where: str) -> Row:
    if not isinstance(row, Mapping):
        raise Error(f'{where} is {type(row).__name__}, not a dict such as {{"prompt": "What is 6 * 7?"}}')
    return {str(column): plain(value, f"`{column}` in {where}") for column, value in row.items()}


def plain(value: Any, where: str) -> Any:
    """`value` in JSON's types."""
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {str(key): plain(item, where) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, where) for item in value]
    if hasattr(value, "tolist"):
        return plain(value.tolist(), where)
    if isinstance(value, date | time | Decimal | Path):
        return str(value)
    raise Error(f"{where} is {type(value).__name__}, which JSON cannot hold. Convert it, or leave it out")
