"""An outage is waited for wherever it begins, and the hub is asked by one rank."""

import itertools
import os
import time
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import datasets
import fsspec
import huggingface_hub
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from huggingface_hub import constants

from rljob_api.errors import UserError
from rljob_api.spec.models import ModelSource
from rljob_worker.data.sharing import load_shared_data
from rljob_worker.runtime import outages
from rljob_worker.runtime.hub import from_hub
from rljob_worker.runtime.reporting import Reporter
from tests.data.helpers import spec_for, understood, write_lines
from tests.support.hub import running_hub
from tests.support.jobs import run_job
from tests.support.ranks import run_ranks
from tests.support.tiny import tiny_model, tiny_tokenizer

ROWS = {"README.md": b"Rows.", "train.jsonl": b'{"prompt": "seen"}\n', "test.jsonl": b'{"prompt": "held out"}\n'}
MODEL = {"config.json": b"{}", "tokenizer.json": b"[]", "chat_template.jinja": b"{{ 1 }}", "model.safetensors": b"w"}


@pytest.fixture
def hub(monkeypatch):
    """The libraries talk to it alone, and neither they nor we pause between tries."""
    with running_hub({"team/rows": ROWS, "team/model": MODEL}) as hub:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        ours = {"ENDPOINT": hub.url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
        for name, value in (ours | {"HF_HUB_DISABLE_TELEMETRY": True, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}).items():
            monkeypatch.setattr(constants, name, value)
        theirs = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": False}
        for name, value in (theirs | {"USE_PARQUET_EXPORT": False, "HF_UPDATE_DOWNLOAD_COUNTS": False}).items():
            monkeypatch.setattr(datasets.config, name, value)
        monkeypatch.setattr(huggingface_hub.utils._http, "time", SimpleNamespace(**vars(time) | {"sleep": abs}))
        monkeypatch.setattr(outages, "_FIRST_PAUSE_SECONDS", 0)
        empty_caches(monkeypatch, "first")
        yield hub


def empty_caches(monkeypatch, name):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", os.path.abspath(f"{name}/hub"))
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", os.path.abspath(f"{name}/datasets"))
    huggingface_hub.HfFileSystem.clear_instance_cache()


def fetch_rows():
    return understood("team/rows")


def fetch_model():
    """In the order of a job: the commit, the description and the weights."""
    source = ModelSource(path="team/model")
    pinned = ModelSource(path="team/model", revision=from_hub(source, "actor", ["config.json"]).name)
    described = {file.name for file in from_hub(pinned, "actor", ["*.json", "*.jinja"]).iterdir()}
    return sorted(described), from_hub(pinned, "actor", ["model*.safetensors"]).joinpath("model.safetensors").exists()


@pytest.mark.parametrize(
    ("fetch", "expected"),
    [
        (fetch_rows, [{"prompt": "seen"}]),
        (fetch_model, (["chat_template.jinja", "config.json", "tokenizer.json"], True)),
    ],
)
def test_an_outage_is_waited_for_at_whichever_request_it_begins(hub, monkeypatch, caplog, fetch, expected):
    assert fetch() == expected
    for first in range(len(hub.requests)):
        empty_caches(monkeypatch, first)
        hub.requests.clear()
        caplog.clear()
        hub.is_down = lambda number, first=first: number >= first and not outages.is_waiting()
        with outages.waiting_out_outages(Reporter()):
            assert fetch() == expected, hub.requests
        assert "for an outage to end" in caplog.text


def test_an_outage_that_outlasts_the_wait_is_worth_a_restart_and_a_wrong_name_is_not(hub, monkeypatch):
    with outages.waiting_out_outages(Reporter()), pytest.raises(UserError, match="doesn't exist on the Hub"):
        understood("team/absent")
    hub.is_down = lambda number: True
    monkeypatch.setenv(outages.PATIENCE_VARIABLE, "0.01")
    with outages.waiting_out_outages(Reporter()), pytest.raises(ConnectionError, match=r"reach \(HTTP status 503\)"):
        fetch_rows()


def test_in_an_outage_the_cache_stands_in_unless_a_revision_is_named(hub):
    rows = fetch_rows()
    hub.is_down = lambda number: True
    assert fetch_rows() == rows
    with pytest.raises(ConnectionError):
        understood({"path": "team/rows", "revision": "v1"})


def test_a_data_url_is_waited_for(hub):
    hub.is_down = lambda number: number < 3
    with outages.waiting_out_outages(Reporter()):
        assert understood(f"{hub.url}/team/rows/resolve/main/train.jsonl") == [{"prompt": "seen"}]


@pytest.mark.parametrize("path", ["", "/*.csv", "/0.csv"])
def test_a_store_that_fails_now_and_then_loses_no_file(hub, monkeypatch, tmp_path, path):
    bucket, info, calls = f"memory://{tmp_path.name}", MemoryFileSystem.info, itertools.count()
    for number in range(3):
        fsspec.filesystem("memory").pipe(f"{bucket}/{number}.csv", f"prompt\n{number}\n".encode())
    expected = understood(bucket + path)

    def flaky(*arguments, **options):
        if next(calls) == 0:
            raise TimeoutError
        return info(*arguments, **options)

    monkeypatch.setattr(MemoryFileSystem, "info", flaky)
    with outages.waiting_out_outages(Reporter()):
        assert understood(bucket + path) == expected


def test_a_job_outlasts_an_outage_without_a_restart_and_shows_its_warnings(hub, tmp_path):
    model = {file.name: file.read_bytes() for file in tiny_model(tmp_path / "actor").iterdir()}
    rows = b'{"prompt": "Q", "completion": "A", "label": false}\n'
    hub.repositories = {"team/model": model, "team/rows": {"README.md": b"Rows.", "train.jsonl": rows}}
    seen = Counter()

    def is_down(number):
        """For more requests than the libraries make by themselves: first for the model, and then for the rows."""
        seen.update([kind := "datasets" in hub.requests[number]])
        return seen[kind] <= 20

    hub.is_down = is_down
    spec = spec_for("team/rows", "sft", models={"actor": {"path": "team/model"}}, steps=1, allocation="d2")
    status = run_job(spec.as_written(), tmp_path).status
    assert status.failures == 0
    for words in ("outage to end. spec.models.actor.path", "outage to end. spec.data.train[0]", "`label` is false"):
        assert any(words in warning for warning in status.warnings), status.warnings


@pytest.mark.slow
def test_a_bad_row_that_the_first_rank_meets_ends_the_job_for_all(tmp_path):
    models = {"actor": {"path": str(tiny_model(tmp_path / "actor"))}}
    spec = spec_for(write_lines("a.jsonl", [{"prompt": "Q"}]), "sft", models=models, allocation="d2")
    assert "a.jsonl, line 1: has no completion" in run_job(spec.as_written(), tmp_path, check=False).status.message


def load_on_a_pod_of_its_own(ranks, spec):
    os.environ["RLJOB_DATA_CACHE"] = f"pod-{ranks.rank}"
    tokenizer = tiny_tokenizer()
    data = load_shared_data(spec, tokenizer, 512, replace(ranks, local_rank=0), Reporter())
    held_out = {name: list(rows) for name, rows in data.eval.items()}
    return list(data.train), data.train.fingerprint, held_out, data.counts, tokenizer.chat_template


def test_three_pods_ask_the_hub_as_often_as_one_and_get_the_same_rows(hub, monkeypatch):
    spec = spec_for("team/rows", data={"eval": [{"path": "team/rows"}], "chatTemplate": "{{ messages[0].content }}"})
    (alone,) = run_ranks(1, load_on_a_pod_of_its_own, spec)
    asked, hub.requests[:] = len(hub.requests), []
    empty_caches(monkeypatch, "second")
    assert run_ranks(3, load_on_a_pod_of_its_own, spec) == [alone] * 3
    assert len(hub.requests) == asked
    assert [rows[0].row.prompt for rows in (alone[0], alone[2]["rows"])] == ["seen", "held out"]
