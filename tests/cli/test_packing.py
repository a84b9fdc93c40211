"""Which local files `rljob submit` packs, and how the manifest finds them afterwards."""

import json
from contextlib import chdir

import pytest

from rljob.client.packing import pack
from rljob_api.errors import ManifestError
from rljob_api.manifest import load_manifest
from rljob_api.validation import parse_spec
from rljob_worker.data.sources import sources_of
from rljob_worker.data.template import job_template
from tests.algorithms.toy import without_costs
from tests.operator.pods import files_of
from tests.support.jobs import run_job, write_manifest
from tests.support.manifests import grpo_with
from tests.support.tiny import tiny_model


def packed(folder, files, *overrides, others=()):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    manifest = load_manifest(write_manifest(folder, grpo_with(*overrides), *others))
    return pack(manifest, manifest.only_job())


def test_a_packed_job_trains_elsewhere_exactly_as_it_does_in_its_folder(tmp_path):
    files = {
        "data/a.jsonl": '{"prompt": "naïve"}\n',
        "data/b.jsonl": '{"prompt": "two"}\n',
        "held out/a.jsonl": '{"prompt": "three"}\n',
        "code/score.py": "from shared import size\n\ndef long(completions, **_):\n    return size(completions)\n",
        "code/shared.py": "def size(texts):\n    return [len(text.encode()) for text in texts]\n",
        "code/unused.py": "",
    }
    overrides = [
        f"models.actor.path={tiny_model(tmp_path / 'model')}",
        'data={train: [{path: "data/*.jsonl"}], eval: [{path: "held out/a.jsonl"}]}',
        'rewards=[{type: python, function: "code/score.py:long"}]',
        "sampling.maxNewTokens=3",
    ]
    job, config_map, _ = packed(tmp_path / "here", files, *overrides)
    assert sorted(files_of(config_map).values()) == sorted(text.encode() for text in files.values() if text)
    here = run_job(grpo_with(*overrides)["spec"], tmp_path / "here")
    there = run_job(job["spec"], tmp_path / "there", others=[config_map])
    assert (without_costs(there.metrics), there.samples) == (without_costs(here.metrics), here.samples)


def rows_read(spec, folder):
    with chdir(folder):
        data = parse_spec(spec).data
        return [
            (source.name, [record["prompt"] for _, record in source.records()])
            for role in ("train", "eval")
            for source in sources_of(data, role)
        ]


def lay_out(folder, files):
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        ('{train: [{path: "data/*.jsonl", split: train}]}', [("data", ["data/train.jsonl"])]),
        ('{train: [{path: "data/*.jsonl", split: test}]}', [("data", ["data/test.jsonl"])]),
        ('{train: [{path: "parts/**", split: dev}]}', [("parts", ["parts/dev/0.jsonl", "parts/dev/1.jsonl"])]),
        ('{train: [{path: "parts/*.jsonl", limit: 1}]}', [("parts", ["parts/2.jsonl"])]),
        (
            '{train: [{path: "parts/dev/*"}, {path: "parts/dev/*", limit: 1}]}',
            [("dev", ["parts/dev/0.jsonl", "parts/dev/1.jsonl"]), ("dev-2", ["parts/dev/0.jsonl"])],
        ),
        ('{train: [{path: "*.csv"}]}', [("data", ["local.csv", "own.csv"])]),
        (
            '{train: [{path: "*.jsonl"}], eval: [{path: data/test.jsonl}]}',
            [("data", ["own.jsonl"]), ("test", ["data/test.jsonl"])],
        ),
    ],
    ids=["split", "other split", "split by folder", "order", "names", "beside a ConfigMap", "held out"],
)
def test_a_packed_job_reads_the_rows_that_it_reads_in_its_folder(tmp_path, data, expected):
    names = ["data/train", "data/test", "parts/2", "parts/10", "parts/dev/0", "parts/dev/1"]
    files = {f"{name}.jsonl": json.dumps({"prompt": f"{name}.jsonl"}) for name in names}
    provided = {"own.jsonl": '{"prompt": "own.jsonl"}', "own.csv": "prompt\nown.csv"}
    own = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "own"}, "data": provided}
    files["local.csv"] = "prompt\nlocal.csv"
    job, config_map, _ = packed(tmp_path / "here", files, f"data={data}", "files=[own]", others=[own])
    here, there = (
        lay_out(tmp_path / "here", files_of(own)),
        lay_out(tmp_path / "pod", files_of(own) | files_of(config_map)),
    )
    assert rows_read(job["spec"], there) == rows_read(grpo_with(f"data={data}")["spec"], here) == expected


def test_a_chat_template_in_a_file_is_packed(tmp_path):
    overrides = ["data.train=[{path: org/set}]", "data.chatTemplate=templates/mine.jinja"]
    job, config_map, _ = packed(tmp_path, {"templates/mine.jinja": "{{ messages }}"}, *overrides)
    with chdir(lay_out(tmp_path / "pod", files_of(config_map))):
        assert job_template(parse_spec(job["spec"]).data) == "{{ messages }}"


def test_packed_code_hides_no_library(tmp_path):
    files = {"code/random.py": "import random, statistics\nf = 1", "code/statistics.py": "raise KeyError"}
    overrides = ["data.train=[{path: org/set}]", "hooks.afterStep=code/random.py:f"]
    job, config_map, _ = packed(tmp_path, files, *overrides)
    assert (job["spec"]["hooks"]["afterStep"], list(files_of(config_map))) == ("own_random.py:f", ["own_random.py"])


def test_what_the_pod_finds_by_itself_is_left_alone(tmp_path):
    own = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "own"}, "data": {"rows.jsonl": "{}"}}
    overrides = [
        "data.train=[{path: rows.jsonl}, {path: /storage/rows.jsonl}, {path: org/set}, {path: 's3://bucket/a.csv'}]",
        "rewards=[{type: python, function: 'installed.module:score'}]",
        "files=[own]",
    ]
    job, config_map, _ = packed(tmp_path, {"rows.jsonl": "other"}, *overrides, others=[own])
    assert (job["spec"], config_map) == (grpo_with(*overrides)["spec"], None)


def test_hooks_and_binary_data_are_packed_under_a_name_that_follows_their_content(tmp_path):
    overrides = ["data.train=[{path: rows.parquet}]", "hooks.afterStep=hooks:after"]
    job, first, _ = packed(tmp_path, {"rows.parquet": b"\x00\xff", "hooks.py": "after = print\n"}, *overrides)
    assert files_of(first) == {"rows.parquet": b"\x00\xff", "hooks.py": b"after = print\n"}
    assert job["spec"]["files"] == [first["metadata"]["name"]]
    assert packed(tmp_path, {"rows.parquet": b"\x01"}, *overrides)[1]["metadata"] != first["metadata"]


@pytest.mark.parametrize(
    ("files", "override", "words"),
    [
        ({}, "data.train=[{path: rows.jsonl}]", r"data.train\[0\].path: `rows.jsonl` does not exist"),
        ({"hook.py": "\ndef broken("}, "hooks.afterStep=hook:after", "hook.py, line 2"),
        ({}, "data.chatTemplate=absent.jinja", "`absent.jinja` does not exist"),
        ({}, "models.actor.path=./absent", "actor.path: `./absent` does not exist"),
        ({"outputs/a/model/config.json": "{}"}, "models.actor.path=outputs/a", "outputs/a has no config.json"),
        ({"outputs/a/job.json": "{}"}, "resumeFrom.path=outputs/a", "pods will not have `outputs/a`.*--include"),
    ],
    ids=["missing", "syntax", "template", "model", "no model", "checkpoint"],
)
def test_what_cannot_be_packed_is_refused(tmp_path, files, override, words):
    with pytest.raises(ManifestError, match=words):
        packed(tmp_path, files, override)
