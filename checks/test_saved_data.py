"""Folders that `datasets` saves give the rows that it would load from them."""

import json
import subprocess
import sys
from datetime import date, datetime
from decimal import Decimal

import datasets
import pyarrow as pa
import pyarrow.feather
import pytest
from driver import BINARY, TINY_MODELS, cohort

datasets.disable_progress_bars()

# It keeps the rows that reach it.
REWARD = """
import json, pathlib

def reward(completions, row, **_):
    with pathlib.Path(__file__).with_name("seen.jsonl").open("a") as seen:
        seen.writelines(json.dumps(one) + "\\n" for one in row)
    return [0.0] * len(completions)
"""
SETTINGS = [f"model={TINY_MODELS / 'qwen2'}", "rollout.max_tokens=1", f"python={sys.executable}"]


def seen_by_reward(scratch, data):
    """The column `row` of each row of the test split."""
    (scratch / "reward.py").write_text(REWARD)
    cohort("eval", *SETTINGS, f"data.test={data}", f"reward={scratch / 'reward.py'}:reward")
    rows = [json.loads(line) for line in (scratch / "seen.jsonl").read_text().splitlines()]
    (scratch / "seen.jsonl").unlink()
    return sorted(rows, key=lambda row: row["number"])


def numbered(numbers):
    return datasets.Dataset.from_list([{"question": f"{n}?", "row": {"number": n}} for n in numbers])


def test_every_usual_type_reads_back_with_its_nulls(tmp_path):
    value = datasets.Value
    columns = {
        "flag": (value("bool"), True),
        "small": (value("int8"), -7),
        "huge": (value("uint32"), 2**32 - 1),
        "double": (value("float64"), -0.1),
        "text": (value("large_string"), "Café 🙂"),
        "nothing": (value("null"), None),
        "label": (datasets.ClassLabel(names=["no", "yes"]), 1),
        "messages": (datasets.List({"role": value("string")}), [{"role": "user"}, {"role": None}]),
        "grid": (datasets.LargeList(datasets.List(value("int32"), length=2)), [[1, 2], [3, None]]),
        "mixed": (datasets.Json(), {"a": [1, "b"]}),
    }
    # These change on the way.
    spelt = {
        "single": (value("float32"), 0.1, 0.1),
        "price": (value("decimal128(6, 2)"), Decimal("-0.05"), "-0.05"),
        "day": (value("date32"), date(1969, 12, 31), "1969-12-31"),
        "time": (value("timestamp[ms]"), datetime(2024, 2, 29, 1, 2, 3), "2024-02-29 01:02:03.000000 +00:00"),
        "image": (value("binary"), b"\xff\xd8", None),
    }
    columns |= spelt

    def rows(place):
        """In each column, another third of the values is null."""
        cells = list(enumerate(columns.items()))
        return [
            {"number": n} | {name: column[place] if (n + at) % 3 else None for at, (name, column) in cells}
            for n in range(19)
        ]

    types = {"number": value("int64")} | {name: column[0] for name, column in columns.items()}
    features = datasets.Features({"question": value("string"), "row": types})
    dataset = datasets.Dataset.from_list([{"question": "Why?", "row": row} for row in rows(1)], features)
    dataset.save_to_disk(tmp_path / "saved", num_shards=2)
    assert seen_by_reward(tmp_path, tmp_path / "saved") == rows(-1)


def test_only_the_shards_of_the_split_are_read(tmp_path):
    saved = tmp_path / "saved"
    chosen = numbered(range(40)).shuffle(seed=0).select(range(9))
    splits = datasets.DatasetDict(train=numbered(range(50, 54)), test=chosen)
    splits.save_to_disk(saved, num_shards={"train": 1, "test": 3})
    # Mapping leaves its cache beside the shards.
    datasets.load_from_disk(saved)["test"].map(lambda row: {"more": 1})
    assert any(saved.glob("test/cache-*.arrow"))
    (saved / "test_notes.json").write_text("{}")
    expected = [{"number": n} for n in sorted(row["number"] for row in chosen["row"])]
    assert seen_by_reward(tmp_path, saved) == expected
    assert seen_by_reward(tmp_path, saved / "test") == expected
    outcome = cohort(
        "train",
        *SETTINGS,
        f"data.train={saved}",
        "reward=length",
        "rollout.prompts=1",
        f"output={tmp_path / 'run'}",
        "--json",
    )
    assert json.loads(outcome)["steps"] == 4
    state = (saved / "test/state.json").read_text()
    (saved / "test/state.json").write_text("")
    with pytest.raises(AssertionError, match=r"state\.json is missing or damaged"):
        seen_by_reward(tmp_path, saved)
    (saved / "test/state.json").write_text(state)
    for name in ["dataset_dict.json", "test_notes.json"]:
        (saved / name).unlink()
    assert seen_by_reward(tmp_path, saved) == expected


def test_arrows_file_format_reads_too(tmp_path):
    pyarrow.feather.write_feather(
        numbered([3, 4]).data.table, tmp_path / "a.arrow", compression="uncompressed"
    )
    assert seen_by_reward(tmp_path, tmp_path / "a.arrow") == [{"number": 3}, {"number": 4}]


@pytest.mark.parametrize(
    ("column", "compression", "cause"),
    [
        (pa.array(["a"]), "zstd", "it is compressed"),
        (pa.array(["a"]).dictionary_encode(), "uncompressed", "`question` is not"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, column, compression, cause):
    pyarrow.feather.write_feather(
        pa.table({"question": column}), tmp_path / "a.arrow", compression=compression
    )
    words = [BINARY, "eval", *SETTINGS, f"data.test={tmp_path / 'a.arrow'}", "reward=length"]
    done = subprocess.run(words, capture_output=True, text=True, check=False)
    assert done.returncode == 2
    assert cause in done.stderr
