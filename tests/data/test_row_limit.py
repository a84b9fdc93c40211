"""The limit on a row holds in every format, and what is beyond it is never held in memory."""

import gzip
import json
import tracemalloc
from pathlib import Path

import datasets
import pyarrow
import pyarrow.parquet
import pytest

from rljob_api.errors import UserError
from rljob_worker.data import parquet_file, row_limit
from rljob_worker.data.loading import load_data
from tests.data.helpers import spec_for, understood
from tests.support.tiny import tiny_tokenizer

MIB = 1 << 20
# Each file's start, what it then repeats, and the line of its endless row.
ENDLESS = {
    "a.txt": (b"fine\n", b"x", 2),
    "spaces.txt": (b"fine\n", b" ", 2),
    "a.jsonl": (b'{"prompt": "fine"}\n{"prompt": "', b"x", 2),
    "list.json": (b'[{"prompt": "fine"},\n{"prompt": [', b'"0123456789",\n', 2),
    "header.csv": (b"", b"x", 1),
    "cell.csv": (b"prompt\nfine\n", b"x", 3),
    "newlines.csv": (b'prompt\nfine\n"', b"\n", 3),
    "cells.csv": (b"prompt,answer\nfine,1\n", b'"0123456789\n",', 3),
    "cells.tsv": (b"prompt\tanswer\nfine\t1\n", b"\t", 3),
}


@pytest.fixture(autouse=True)
def small_limit(monkeypatch):
    monkeypatch.setattr(row_limit, "MAX_ROW_CHARACTERS", MIB)


@pytest.mark.parametrize("name", ENDLESS)
def test_an_endless_row_is_refused_in_bounded_memory(name):
    start, piece, line = ENDLESS[name]
    stretch = gzip.compress(piece * (MIB // len(piece)))
    Path(f"{name}.gz").write_bytes(gzip.compress(start) + stretch * 200)
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match=f"line {line}: a row is larger than 1 MiB"):
            understood(f"{name}.gz")
        assert tracemalloc.get_traced_memory()[1] < 30 * MIB
    finally:
        tracemalloc.stop()


def write(name, texts):
    rows = [{"prompt": text} for text in texts]
    if name == "saved":
        datasets.Dataset.from_list(rows).save_to_disk(name)
    elif ".parquet" in name:
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), name)
    else:
        lines = {"txt": texts, "csv": ["prompt", *texts], "jsonl": map(json.dumps, rows)}[name.split(".")[1]]
        Path(name).write_text("".join(f"{line}\n" for line in lines))
    return name


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.jsonl", "a.parquet", "saved"])
def test_the_limit_is_on_each_row_and_not_on_their_sum(name, monkeypatch):
    monkeypatch.setattr(parquet_file, "_largest_possible_row", lambda metadata: 0)  # the child has the real limit
    texts = ["a", *(letter * (MIB - 100) for letter in "bcd"), "e"]
    assert [row["prompt"] for row in understood(write(name, texts))] == texts
    with pytest.raises(UserError, match=r"(line [23]|row 2): a row is larger than 1 MiB"):
        understood(write(name, ["a", "b" * (MIB + 100), "c"]))


def test_a_row_far_beyond_the_context_is_dropped_without_tokenizing_all_of_it(monkeypatch):
    tokenizer, sizes = tiny_tokenizer(), []
    call = type(tokenizer).__call__
    monkeypatch.setattr(
        type(tokenizer), "__call__", lambda *given, **named: sizes.append(len(given[1])) or call(*given, **named)
    )
    data = load_data(spec_for(write("a.jsonl", ["a", "b" * (MIB - 100)])), tokenizer, 512)
    assert (data.counts["rows"], data.counts["dropped"], max(sizes)) == (1, 1, MIB // 2)


@pytest.mark.parametrize("packed", [False, True])
def test_parquet_that_could_unpack_to_much_is_read_by_a_child(packed):
    texts = [f"{number}" * 100_000 for number in range(20)]
    path = Path(write("a.parquet", texts))
    path.write_bytes(gzip.compress(path.read_bytes()) if packed else path.read_bytes())
    assert [row["prompt"] for row in understood("a.parquet")] == texts


def test_a_small_parquet_file_that_unpacks_to_gigabytes_is_refused(monkeypatch):
    monkeypatch.setattr(parquet_file, "MAX_UNPACKED_BYTES", 300 * MIB)
    repeats = pyarrow.DictionaryArray.from_arrays([0] * 20_000, ["x" * 100_000])
    table = pyarrow.table({"prompt": ["a"], "more": pyarrow.ListArray.from_arrays([0, 20_000], repeats)})
    pyarrow.parquet.write_table(table, "a.parquet", store_schema=False)
    with pytest.raises(UserError, match=r"a.parquet, at or after row 1: a row is larger than 32 MiB"):
        understood("a.parquet")
