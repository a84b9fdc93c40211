import json
from contextlib import closing
from pathlib import Path

from rljob_api.validation import parse_spec
from rljob_worker.data.rows import Rows
from rljob_worker.data.shapes import as_understood
from rljob_worker.data.sources import sources_of


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def system(content):
    return {"role": "system", "content": content}


def write_lines(name, rows):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return name


def spec_for(source, algorithm="grpo", data=None, **spec):
    """`source` is a path, a source or a list of sources."""
    sources = source if isinstance(source, list) else [source if isinstance(source, dict) else {"path": source}]
    if algorithm in ("grpo", "eval"):
        spec = {"rewards": [{"type": "python", "function": "m:f"}], "sampling": {"maxNewTokens": 8}} | spec
    sections = {"algorithm": {"name": algorithm}, "models": {"actor": {"path": "model"}}}
    return parse_spec(sections | {"data": {"train": sources} | (data or {})} | spec)


def understood(source, algorithm="grpo", **data):
    spec = spec_for(source, algorithm, data)
    with closing(Rows(spec, sources_of(spec.data, "train"))) as rows:
        return [as_understood(row) for row in rows]
