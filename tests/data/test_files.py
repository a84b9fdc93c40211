"""Files as people save them give the rows of clean ones, and broken ones name their line."""

import gzip
import json
import lzma
import re
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from rljob_api.errors import UserError
from rljob_worker.data import json_file
from tests.data.helpers import understood, write_lines

ROWS = [
    {"prompt": "Agent, number?", "answer": "007"},
    {"prompt": 'Two\nlines; "café"', "answer": "1,000"},
    {"prompt": "Price?", "answer": "1.50"},
]
LINES = "".join(f"{json.dumps(row, ensure_ascii=False)}\n" for row in ROWS)
CSV = 'prompt,answer\n"Agent, number?",007\n"Two\nlines; ""café""","1,000"\nPrice?,1.50\n'
SEMICOLONS = 'prompt;answer\nAgent, number?;007\n"Two\nlines; ""café""";1,000\nPrice?;1.50\n'
SAME_ROWS = {
    "plain.jsonl": LINES.encode(),
    "bom-crlf-blank.jsonl": ("\ufeff\n" + LINES.replace("\n", "\r\n\r\n")).encode(),
    "number.jsonl": LINES.replace('"1.50"', "1.50").encode(),
    "case.jsonl": LINES.replace("prompt", "Prompt").replace("answer", "ANSWER ").encode(),
    "lines.json": LINES.rstrip().encode(),
    "array.json": json.dumps(ROWS).encode(),
    "pretty.jsonl": json.dumps(ROWS, indent=2).encode(),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}).encode(),
    "no-suffix.gz": gzip.compress(LINES.encode()),
    "plain.csv": CSV.encode(),
    "zipped.csv.gz": gzip.compress(CSV.encode()),
    "excel.csv": ("\ufeff" + SEMICOLONS + ";\n;\n").replace("\n", "\r\n").encode(),
    "titled.csv": ("Questions, exported today\n\n" + CSV.replace("prompt,answer", "Prompt,Answer")).encode(),
    "declared.csv": ("sep=;\n" + SEMICOLONS).encode(),
    "spaced.csv": re.sub(r',(?=a|007|"1|1\.)', ", ", CSV).encode(),
    "indexed.csv": b',prompt,answer\n0,"Agent, number?",007\n1,"Two\nlines; ""caf\xc3\xa9""","1,000"\n2,Price?,1.50\n',
    "unicode.tsv": re.sub(r";(?! )", "\t", SEMICOLONS).encode("utf-16"),
}
GOOD = b'{"prompt": "a"}\n'
BROKEN = [
    ("a.jsonl", GOOD + b'\n{"prompt": "b"\n' + GOOD, "a.jsonl, line 3: is not valid JSON"),
    ("a.jsonl", GOOD + b'{"prompt": "b', "line 2: is not valid JSON"),
    ("a.jsonl", GOOD + b'"b"\n', "line 2: a row must be an object"),
    ("a.jsonl", GOOD + b'{"promt": "b"}\n', "line 2: has no prompt. Its columns are: `promt`"),
    ("a.jsonl", GOOD + b'{"prompt": " "}\n', "line 2: its prompt is empty"),
    ("a.jsonl", GOOD + b'{"prompt": "\\ud83d"}\n', "line 2: is not UTF-8"),
    ("a.jsonl", GOOD + b'{"prompt": ' + b"[" * 100_000, "line 2: is nested too deeply"),
    ("a.jsonl", b"\n\n", "has no usable rows"),
    ("a.json", b'[\n{\n"prompt": "a"\n},\n{\n"prompt": b\n}\n]', "line 6: is not valid JSON"),
    ("a.json", b"[\n" + GOOD, "line 1: this [ is never closed"),
    ("a.csv", b'prompt,answer\n"a\nb",1\nc,1,000\n', "a.csv, line 4: the header has 2 cells, but this row has 3"),
    ("a.csv", b'prompt,answer\na,1\n"b,2\nc,3\n', "line 3: is not valid CSV"),
    ("a.csv", b"prompt,answer\na,1\ncaf\xe9,2\n", "line 3: is not UTF-8"),
    ("a.csv", b"prompt\na\0b\n", "line 2: has a NUL byte"),
    ("a.csv", b"prompt,prompt\na,b\n", "two columns are named `prompt`"),
    ("a.csv", b"PK\x03\x04", "save it as CSV"),
    ("a.jsonl.gz", gzip.compress(GOOD * 100)[:-9], "damaged gzip"),
    ("a.jsonl", lzma.compress(GOOD), "is compressed with zstd, xz or bzip2"),
    ("a.parquet", b"PAR1 and no more", "damaged Parquet"),
]


@pytest.mark.parametrize("name", SAME_ROWS)
def test_every_way_of_saving_gives_the_same_rows(name):
    Path(name).write_bytes(SAME_ROWS[name])
    assert understood(name) == ROWS


def test_parquet_gives_the_same_rows():
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), "rows.parquet", row_group_size=2)
    assert understood("rows.parquet") == ROWS


def test_a_single_column_is_never_split():
    Path("a.csv").write_text('prompt\nWell, well; well\n"Quoted, too"\n')
    assert understood("a.csv") == [{"prompt": "Well, well; well"}, {"prompt": "Quoted, too"}]


@pytest.mark.parametrize(("name", "content", "message"), BROKEN, ids=[case[2] for case in BROKEN])
def test_a_broken_file_names_the_place_and_the_cause(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(UserError, match=re.escape(message)):
        understood(name)


@pytest.mark.parametrize("chunk", [1, 2, 3, 7, 50])
def test_json_may_be_cut_into_chunks_anywhere(chunk, monkeypatch):
    rows = [{"prompt": "é😀\\" * n, "columns": None, "more": [True, -1.5e-3, {"a": False}]} for n in range(1, 30)]
    write_lines("a.jsonl", rows)
    whole = understood("a.jsonl")
    monkeypatch.setattr(json_file, "_CHUNK", chunk)
    assert understood("a.jsonl") == whole
    assert [row["prompt"] for row in whole] == [row["prompt"] for row in rows]
