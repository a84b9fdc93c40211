"""Where models come from. The hub here is a cache folder, or a server on loopback that only refuses."""

import http.server
import os
import shutil
import threading
from dataclasses import replace
from functools import partial
from pathlib import Path

import huggingface_hub._snapshot_download
import pytest
from huggingface_hub import constants

from rljob_api.errors import UserError
from rljob_api.protocol import Assignment
from rljob_api.validation import parse_job
from rljob_worker.output.folder import OutputFolder
from rljob_worker.replicas import passing, sources
from rljob_worker.replicas.sources import ModelSources
from rljob_worker.runtime.hub import from_hub
from rljob_worker.runtime.ranks import Ranks
from rljob_worker.runtime.reporting import Reporter
from tests.support.hub import running_hub
from tests.support.jobs import manifest_of
from tests.support.ranks import run_ranks
from tests.support.runs.specs import SFT

ALONE = Ranks()
OLD, NEW = "a" * 40, "b" * 40


@pytest.fixture(autouse=True)
def cache(folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(folder / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return folder / "cache"


def fetch(output="output", rehearsal=False, resume_from=None, ranks=ALONE, **source):
    fields = {"models": {"actor": source}, "rehearsal": rehearsal, "resumeFrom": resume_from}
    spec = parse_job(manifest_of(SFT | fields)).spec
    places = {"output": output, "scratch": "scratch", "outcome_file": "", "spec_file": ""}
    assignment = Assignment(role="trainer", job_name="job", job_uid="uid", job_outputs={"earlier": "earlier"}, **places)
    models = ModelSources(assignment, spec, OutputFolder(assignment, spec, ranks), ranks, Reporter())
    return models.fetch(spec.models.actor, "spec.models.actor", weights=True)


def publish(cache, model, commit):
    repository = cache / "models--team--tiny"
    shutil.copytree(model, repository / "snapshots" / commit)
    (repository / "refs").mkdir(exist_ok=True)
    (repository / "refs/main").write_text(commit)


def test_offline_a_restart_gets_the_revision_of_the_first_start(cache, model):
    publish(cache, model, OLD)
    assert fetch(path="team/tiny").name == OLD
    publish(cache, model, NEW)
    assert fetch(path="team/tiny").name == OLD
    assert fetch("another-job", path="team/tiny").name == NEW
    assert fetch("going-on", resume_from={"path": "output"}, path="team/tiny").name == OLD


def test_a_rehearsal_needs_no_weights_and_no_job_starts_from_one(folder, model):
    shutil.copytree(model, "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    shutil.copytree(fetch("earlier", rehearsal=True, path="bare"), "earlier/model")
    assert (folder / "earlier/REHEARSAL.txt").exists()
    with pytest.raises(UserError, match="has no weights"):
        fetch(path="bare")
    with pytest.raises(UserError, match="was a rehearsal"):
        fetch(fromJob="earlier")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"path": "team/absent"}, "path: team/absent is not in the cache"),
        ({"path": "./absent"}, "path: ./absent has no model"),
        ({"path": "rows.jsonl"}, "path: rows.jsonl has no model"),
        ({"path": "."}, "path: . has no config.json"),
        ({"path": "not a name"}, "path: not a name is neither a folder"),
        ({"path": "nosuchstorage://bucket/model"}, "path: nosuchstorage://bucket/model cannot be used"),
        ({"fromJob": "earlier"}, "fromJob: the output of earlier has no model"),
    ],
)
def test_a_missing_model_names_its_field(source, message):
    with pytest.raises(UserError, match=f"^spec.models.actor.{message}"):
        fetch(**source)


@pytest.mark.parametrize(
    ("status", "code", "kind", "message"),
    [
        (403, "GatedRepo", UserError, "is gated"),
        (404, "RepoNotFound", UserError, "neither a folder here nor a model on the hub"),
        (404, "RevisionNotFound", UserError, "revision: team/tiny has no branch"),
        (503, "", ConnectionError, "out of reach"),
    ],
)
def test_only_an_outage_of_the_hub_is_worth_a_retry(monkeypatch, status, code, kind, message):
    class Refusal(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Refusal) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        with pytest.raises(kind, match=message):
            fetch(path="team/tiny", revision="v2")
        hub.shutdown()


def fetch_on_a_node_of_its_own(ranks, endpoint):
    """The first two pods share a cache."""
    constants.HF_HUB_CACHE, constants.HF_HUB_OFFLINE, constants.ENDPOINT = "cache", False, endpoint
    constants.HUGGINGFACE_CO_URL_TEMPLATE = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    huggingface_hub._snapshot_download.HfApi = partial(huggingface_hub.HfApi, endpoint=endpoint)
    passing._PIECE_BYTES = 10_000
    sources.from_hub = lambda *arguments: Path(os.path.relpath(from_hub(*arguments)))  # one path, on every node
    (node := Path(f"node-{max(ranks.rank, 1)}")).mkdir(exist_ok=True)
    os.chdir(node)
    folder = fetch("../output", ranks=replace(ranks, local_rank=0), path="team/tiny")
    return str(folder), {file.name: file.read_bytes() for file in folder.iterdir()}


def test_a_job_downloads_a_model_once_and_its_pods_pass_it_on(model):
    files = {file.name: file.read_bytes() for file in model.iterdir()}
    with running_hub({"team/tiny": files}) as hub:
        folders, contents = zip(*run_ranks(4, fetch_on_a_node_of_its_own, hub.url), strict=True)
    assert all(each == files for each in contents)
    assert [folder.partition("/")[0] for folder in folders] == ["cache", "cache", "scratch", "scratch"]
    assert sum(request.startswith("GET") and request.endswith(".safetensors") for request in hub.requests) == 1
