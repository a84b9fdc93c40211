"""Which bytes are read as which text, and which are refused. A guess at a legacy encoding would train on garbage."""

import gzip
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from rljob_api.errors import UserError
from rljob_worker.data.template import job_template
from tests.data.helpers import spec_for, understood

WIDE = ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
WORDS = "café 中文 😀"
TEXTS = {
    "a.jsonl": f'{{"text": "{WORDS}"}}\r\n',
    "a.json": f'[{{"text": "{WORDS}"}}]',
    "a.csv": f"text\r\n{WORDS}\r\n",
    "a.txt": f"{WORDS}\r",
    "json.gz": f'\n{{"text": "{WORDS}"}}',
    "table.gz": f"text\n{WORDS}",
}


def read(name, content, **data):
    Path(name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    return understood(name, "sft", **data)


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize("encoding", ["utf-8", *WIDE])
def test_a_byte_order_mark_says_which_unicode_it_is(name, encoding):
    assert read(name, f"\ufeff{TEXTS[name]}".encode(encoding)) == read("plain.txt", WORDS.encode())


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize("encoding", ["utf-8", *WIDE])
def test_unicode_needs_no_mark_where_it_starts_in_ascii(name, encoding):
    (row,) = read(name, TEXTS[name].encode(encoding))
    assert WORDS in row.values()


@pytest.mark.parametrize("text", ["a", "ab", "é", "中", "+/v8-", "\x1b$B"])
def test_utf8_is_never_taken_for_something_else(text):
    (row,) = read("a.txt", text.encode())
    assert text in row.values()


def test_files_joined_with_their_marks_are_one_file():
    for name, text in (("a.jsonl", TEXTS["a.jsonl"]), ("a.csv", f"prompt,completion\n{WORDS},b\n")):
        assert read(name, text.encode("utf-8-sig") * 2) == read(name, text.encode()) * 2


@pytest.mark.parametrize(
    "broken", ["café".encode("cp1252"), "中文".encode("gbk"), "café".encode()[:-1], b"\xed\xa0\xbd", b"\xc0\xaf"]
)
@pytest.mark.parametrize(("name", "line"), [("a.jsonl", b'{"text": "%s"}\n'), ("a.csv", b"%s\n"), ("a.txt", b"%s\n")])
def test_bytes_that_are_not_utf8_spoil_only_their_row(name, line, broken):
    before, after = line % b"text" + line % WORDS.encode() * 1000, line % b"last"
    with pytest.raises(UserError, match=f"{name}, line 1002: is not UTF-8 text"):
        read(name, before + line % broken + after)
    assert read(name, before + line % broken + after, badRows="drop") == read(name, before + after)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a\nb".encode("utf-16")[:-1], "a.txt: cannot be decoded"),
        ("a\nb".encode("utf-32")[:-1], "a.txt: cannot be decoded"),
        ("a\n\ud83db".encode("utf-16", "surrogatepass"), "a.txt: cannot be decoded"),
        ("a\nb\0".encode("utf-16"), "a.txt, line 2: has a NUL byte"),
        (b"a\nb\0", "a.txt, line 2: has a NUL byte"),
        (bytes(100), "a.txt, line 1: has a NUL byte"),
    ],
)
def test_what_is_no_text_is_refused(content, message):
    with pytest.raises(UserError, match=message):
        read("a.txt", content)


def test_a_nul_far_into_a_file_is_text():
    assert "a\0b" in read("a.txt", ("中\n" * 1024 + "a\0b").encode())[-1].values()


def test_bytes_in_parquet_are_utf8_with_a_stand_in_for_what_is_not():
    pyarrow.parquet.write_table(pyarrow.table({"prompt": [WORDS.encode(), b"caf\xe9"]}), "a.parquet")
    assert understood("a.parquet") == [{"prompt": WORDS}, {"prompt": "caf\ufffd"}]


def test_a_chat_template_is_utf8_with_or_without_a_mark():
    data = spec_for("a.jsonl", data={"chatTemplate": "chat.jinja"}).data
    for encoding in ("utf-8", "utf-8-sig"):
        Path("chat.jinja").write_bytes("{{ é }}\r\n".encode(encoding))
        assert job_template(data) == "{{ é }}\n"
    Path("chat.jinja").write_bytes("{{ é }}".encode("cp1252"))
    with pytest.raises(UserError, match=r"cannot be read as a file.*utf-8"):
        job_template(data)
