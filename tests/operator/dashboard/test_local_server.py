"""`rljob dashboard FOLDER`: whom it answers, and what it makes of folders in any state."""

import fcntl
import json

import psutil
import pytest

from tests.operator.dashboard.servers import on_this_machine, write_folder
from tests.support.manifests import rljob


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("local") / "outputs"
    write_folder(folder / "done", [{"step": 1, "reward": 0.5}])
    return folder


@pytest.fixture(scope="module")
def served(outputs):
    with on_this_machine(outputs) as dashboard:
        yield dashboard


def test_it_listens_on_loopback_only(served):
    sockets = [each for child in psutil.Process().children() for each in _connections(child)]
    assert [each.laddr.ip for each in sockets if each.status == "LISTEN" and each.laddr.port == served.port] == [
        "127.0.0.1"
    ]


def _connections(process):
    try:
        return process.net_connections()
    except psutil.Error:
        return []


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "other.example"},
        {"Host": "localhost.other.example"},
        {"Origin": "http://other.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec_Fetch_Site": "cross-site"},
        {"Sec_Fetch_Site": "same-site"},
    ],
    ids=str,
)
def test_other_hosts_and_origins_are_refused(served, headers):
    assert served.request("/api/jobs", **headers).status == 403
    assert served.request("/api/jobs/outputs/done/suspend", {"suspend": True}, **headers).status == 403


def test_its_own_page_is_answered_and_unchanged_answers_are_not_sent_again(served):
    reply = served.request("/api/jobs/outputs/done", Origin=served.url.rstrip("/"))
    assert reply.data["history"]["curves"]["steps"] == [1]
    assert served.request("/api/jobs/outputs/done", If_None_Match=reply.getheader("ETag")).status == 304
    assert "default-src 'none'" in served.request("/", Sec_Fetch_Site="cross-site").getheader("Content-Security-Policy")


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/outputs/absent", None, 404, "no output folder"),
        ("/outputs/..%2Foutputs%2Fdone", None, 404, "no output folder"),
        ("/outputs/done/logs/..%2Frljob", None, 404, "no log"),
        ("/outputs/done/samples?step=last", None, 400, "whole number"),
        ("/outputs/done/scale", {"replicas": -1}, 400, "whole number"),
        ("/outputs/done/suspend", {"suspend": "yes"}, 400, "true or false"),
        ("/outputs/done/suspend", 3, 400, "JSON object"),
        ("/outputs/done/suspend", {"suspend": True}, 409, "Ctrl-C"),
    ],
)
def test_bad_requests_are_explained(served, path, body, status, words):
    reply = served.request(f"/api/jobs{path}", body)
    assert (reply.status, words in reply.data["error"]) == (status, True)


def test_forms_and_large_bodies_are_refused(served):
    route = "/api/jobs/outputs/done/suspend"
    assert served.request(route, {"suspend": True}, Content_Type="text/plain").status == 415
    assert served.request(route, {"suspend": "x" * 10_000}).status == 413


def test_a_growing_file_is_followed_through_a_torn_line_and_a_restart(served, outputs):
    def rewards():
        return served.get("/api/jobs/outputs/growing")["history"]["curves"]["series"]["reward"]["mean"]

    metrics = write_folder(outputs / "growing", [{"step": 1, "reward": 1}]) / "metrics.jsonl"
    with metrics.open("a", buffering=1) as file:
        print('{"step": 2, "rew', end="", file=file, flush=True)
        assert rewards() == [1]
        print('ard": 2}', file=file)
        assert rewards() == [1, 2]
    metrics.write_text(
        "".join(json.dumps({"step": n, "reward": value}) + "\n" for n, value in ((1, 1), (2, 7), (3, 8)))
    )
    assert rewards() == [1, 7, 8]


def test_a_run_whose_process_is_gone_is_not_shown_as_running(served, outputs):
    folder = write_folder(outputs / "killed", phase="Running", reason="Training")
    with (folder / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert served.get("/api/jobs/outputs/killed")["phase"] == "Running"
    assert served.get("/api/jobs/outputs/killed")["reason"] == "Interrupted"


def test_a_copy_from_a_cluster_and_a_damaged_folder_are_listed(served, outputs):
    copy = write_folder(outputs / "copy", [{"step": step, "loss": 1 / step} for step in (1, 2)])
    (copy / "rljob.json").unlink()
    (copy / "job.json").write_text('{"finished": true}')
    for name in ("rljob.json", "metrics.jsonl", "samples.jsonl"):
        (write_folder(outputs / f"damaged-{name}") / name).write_bytes(b"\xff{\n[1]\n")
        assert served.get(f"/api/jobs/outputs/damaged-{name}")["step"] == 0
        assert served.get(f"/api/jobs/outputs/damaged-{name}/samples")["lines"] == []
    jobs = {job["name"]: job for job in served.get("/api/jobs")["jobs"]}
    assert [jobs["copy"][key] for key in ("phase", "step", "loss", "sparkline")] == ["Succeeded", 2, 0.5, [1, 0.5]]


def test_the_command_explains_a_missing_folder_and_a_taken_port(served, outputs):
    assert "is not a folder" in rljob("dashboard", outputs / "absent").stderr
    assert "cannot be used" in rljob("dashboard", outputs, "--port", served.port).stderr
