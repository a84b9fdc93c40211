"""The supervisor's routes on a running job, and its judgement on its own."""

import asyncio
import http.client
import json
import os
import time
from pathlib import Path
from zipfile import ZipFile

import psutil
import pytest
from aiohttp.test_utils import TestClient, TestServer
from prometheus_client.parser import text_string_to_metric_families

from rljob_api import protocol
from rljob_api.errors import UserError
from rljob_api.protocol import Assignment, Ending, Outcome, Report
from rljob_api.spec.pods import PodSettings
from rljob_worker.output.lines import last_step, read_steps
from rljob_worker.output.step_files import json_line
from rljob_worker.runtime import machine
from rljob_worker.runtime.auth import READ_ROUTES, auth_headers
from rljob_worker.runtime.downloads import downloading
from rljob_worker.runtime.logs import Redactor
from rljob_worker.runtime.reporting import Reporter
from rljob_worker.supervisor.main import main
from rljob_worker.supervisor.outcomes import last_words, outcome, outcome_of_error, outcome_of_exit
from rljob_worker.supervisor.routes import Routes
from rljob_worker.supervisor.state import WorkerState
from tests.support.cluster.waiting import wait_for
from tests.support.jobs import run_job, start_job
from tests.support.ranks import run_ranks
from tests.support.runs.specs import GRPO, SFT, TWO_PODS, hold_before, processes_in, release


def ask(worker, path, token=None, method="GET"):
    connection = http.client.HTTPConnection("127.0.0.1", worker.assignment.port, timeout=60)
    connection.request(method, path, headers={"Authorization": f"Bearer {token}"} if token else {})
    with connection.getresponse() as reply:
        return reply.status, reply.read().decode()


def test_a_running_job_reports_on_loopback_to_those_with_its_token(folder):
    variables = {protocol.READ_TOKEN_VARIABLE: "only-for-reading", protocol.LOG_FORMAT_VARIABLE: "json"}
    spec = GRPO | TWO_PODS | {"steps": 3, "env": [{"name": name, "value": value} for name, value in variables.items()]}
    with start_job(spec, folder) as job:
        hold_before(job, folder, 3)
        trainer = job.worker()

        def read(path):
            return json.loads(ask(trainer, path, "only-for-reading")[1])

        assert ask(trainer, protocol.HEALTH_ROUTE)[0] == 200
        for route in READ_ROUTES:
            tokens = (None, "another-jobs", "caf\xe9", "only-for-reading", job.token)
            assert [ask(trainer, route, token)[0] for token in tokens] == [401, 401, 401, 200, 200]
            assert ask(trainer, route, "only-for-reading", "POST")[0] == 403
        assert ask(trainer, "/history?after=x", job.token)[0] == 400
        assert ask(trainer, f"/history?after={'1' * 100_000}", job.token)[0] == 400

        assert read("/history") == job.result.metrics
        assert read("/history?after=1") == job.result.metrics[1:]
        assert read("/samples") == read("/samples?step=2") == [s for s in job.result.samples if s["step"] == 2]
        assert read("/samples?step=3") == []
        families = text_string_to_metric_families(ask(trainer, protocol.METRICS_ROUTE, job.token)[1])
        gauges = {(each.name, each.labels.get("name")): each.value for family in families for each in family.samples}
        assert gauges["rljob_trainer_step", None] == 2
        assert gauges["rljob_trainer_metric", "reward"] == job.result.metrics[1]["reward"]

        sockets = [each for process in processes_in(folder) for each in process.net_connections()]
        assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}

        release(folder)
        job.until(lambda: (job.home / "model").exists() and len(processes_in(folder)) == 1, "the ranks' end")
        assert [line["step"] for line in read("/history?after=2")] == [3], "a follower gets the last line"
        result = job.finish()
    lines = [json.loads(line) for line in result.log.splitlines() if line]
    assert any(line["process"] == "rank 0" and line["message"].startswith("step 3/3") for line in lines)


def test_a_trainer_answers_while_its_peer_is_late_and_then_they_meet(folder, monkeypatch):
    def main_with_the_first_late():
        if json.loads(os.environ[protocol.ASSIGNMENT_VARIABLE])["index"] == 0:
            wait_for((folder / "arrived").exists, "the test to let it start")
        return main()

    monkeypatch.setattr("tests.support.jobs.main", main_with_the_first_late)
    with start_job(SFT | TWO_PODS | {"steps": 1}, folder) as job:
        job.tick()
        early = job.worker(number=1)
        job.until(lambda: early.state.report and early.state.report.activity == "waiting for the other ranks")
        (folder / "arrived").touch()
        assert job.finish().status.restarts == 0


@pytest.mark.slow
def test_extra_packages_reach_the_rewards_and_no_shell(folder):
    with ZipFile(folder / "grading-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("grading.py", "def score(completions, **_): return [0.25] * len(completions)")
        metadata = "Metadata-Version: 2.1\nName: grading\nVersion: 1.0\nRequires-Dist: torch\n"
        wheel.writestr("grading-1.0.dist-info/METADATA", metadata)
        wheel.writestr("grading-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("grading-1.0.dist-info/RECORD", "")
    no_index = [{"name": "PIP_NO_INDEX", "value": "1"}, {"name": "PIP_FIND_LINKS", "value": str(folder)}]
    spec = GRPO | {"steps": 1, "env": no_index, "rewards": [{"type": "python", "function": "grading:score"}]}

    assert run_job(spec | {"packages": ["grading>=1"]}, folder).metrics[0]["reward"] == 0.25

    status = run_job(spec | {"packages": ["grading; touch made"], "backoffLimit": 3}, folder, "bad", check=False).status
    assert (status.reason, status.restarts) == ("PackageInstallFailed", 0)
    assert not (folder / "made").exists()


def state_of(ranks=2, index=0, began=True):
    places = {"output": "", "scratch": "", "outcome_file": "", "spec_file": ""}
    assignment = Assignment(role="trainer", job_name="job", job_uid="uid", index=index, grace_seconds=300, **places)
    state = WorkerState(assignment, PodSettings(stallSeconds=100), ranks, Redactor(), Report(), started_at=0)
    for rank in range(ranks if began else 0):
        state.hear(rank, {"kind": "started", "pid": 0}, 0)
        state.hear(rank, {"kind": "began"}, 0)
    return state


def end(state, rank, ending, reason=""):
    state.hear(rank, {"kind": "ended", "outcome": outcome(ending, reason).model_dump()}, 0)


def test_a_job_that_ends_before_its_first_poll_waits_until_its_curves_are_copied(tmp_path, monkeypatch):
    monkeypatch.setenv(protocol.TOKEN_VARIABLE, "token")
    (tmp_path / "metrics.jsonl").write_text('{"step": 1}\n')
    state = state_of()
    state.assignment = state.assignment.model_copy(update={"followed": True, "output": str(tmp_path)})
    state.report = Report(step=1, total_steps=1)

    async def scenario():
        routes = Routes(state)
        async with TestClient(TestServer(routes.application())) as client:
            ending = asyncio.create_task(routes.let_follower_catch_up())
            assert not (await asyncio.wait([ending], timeout=1.5))[0]
            reply = await client.get(protocol.HISTORY_ROUTE, headers=auth_headers())
            assert await reply.json() == [{"step": 1}]
            await ending

    asyncio.run(scenario())


def test_a_stop_waits_for_every_ranks_checkpoint_for_the_whole_grace_period():
    state = state_of()
    state.request_stop(10)
    end(state, 0, Ending.PREEMPTED)
    assert state.verdict(300) is None
    assert state.verdict(309).ending is Ending.PREEMPTED


def test_a_stop_before_training_does_not_wait():
    state = state_of(began=False)
    state.request_stop(10)
    assert state.verdict(10).ending is Ending.PREEMPTED


@pytest.mark.parametrize(
    ("ending", "verdict"),
    [(Ending.RETRY, Ending.PREEMPTED), (Ending.FAILED, Ending.FAILED), (Ending.DONE, Ending.DONE)],
)
def test_only_a_retry_is_put_down_to_the_stop(ending, verdict):
    state = state_of(ranks=1)
    state.request_stop(10)
    end(state, 0, ending)
    assert state.verdict(11).ending is verdict


def test_a_stall_is_silence_from_every_rank_while_nothing_else_is_awaited():
    assert state_of(began=False).verdict(1000) is None
    assert state_of(began=False).verdict(4000).reason == "StartupDeadlineExceeded"
    assert state_of(index=1).verdict(1000) is None
    state = state_of()
    state.hear(1, {"kind": "progress", "activity": "decoding"}, 90)
    assert state.verdict(150) is None
    state.hear(0, {"kind": "waiting", "waiting": True}, 150)
    assert state.verdict(5000) is None
    state.hear(0, {"kind": "waiting", "waiting": False}, 5000)
    assert state.verdict(5099) is None
    assert state.verdict(5101).reason == "Stalled"


def test_a_download_on_another_pod_is_progress_and_a_stuck_one_is_not(tmp_path):
    class Counter(Reporter):
        signs = 0

        def progress(self, activity=""):
            self.signs += not activity

    def work(ranks):
        moving, stuck = Counter(), Counter()
        with downloading("fetching", ranks, moving):
            while ranks.rank == 1 and moving.signs < 2:
                (tmp_path / "part").write_bytes(bytes(1 << 16))
                time.sleep(0.05)
        with downloading("fetching", ranks, stuck):
            time.sleep(1.1 * ranks.rank)
        return moving.signs >= 2, stuck.signs

    assert run_ranks(2, work) == [(True, 0)] * 2


def caused_by(cause):
    error = RuntimeError("wrapped")
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "ending", "reason"),
    [
        (UserError("no", "BadData"), Ending.FAILED, "BadData"),
        (ExceptionGroup("tasks", [caused_by(UserError("no", "BadData"))]), Ending.FAILED, "BadData"),
        (UserError("the reward raised: CUDA out of memory", "UserCodeFailed"), Ending.FAILED, "UserCodeFailed"),
        (caused_by(OSError(28, "No space left on device")), Ending.FAILED, "DiskFull"),
        (RuntimeError("CUDA out of memory. Tried to allocate 2 GiB"), Ending.FAILED, "OutOfMemory"),
        (RuntimeError("[gloo/transport/tcp/pair.cc:547] Connection closed by peer"), Ending.RETRY, "PeerLost"),
        (ConnectionError("the hub is out of reach"), Ending.RETRY, "Unreachable"),
        (ZeroDivisionError(), Ending.RETRY, "WorkerError"),
    ],
)
def test_what_a_retry_can_mend(error, ending, reason):
    result = outcome_of_error(error, "rank 3")
    assert (result.ending, result.reason) == (ending, reason)


def test_a_kill_by_the_kernel_is_told_from_any_other(tmp_path):
    (tmp_path / "memory.events").write_text("low 0\noom 3\noom_kill 2\noom_group_kill 0\n")
    assert machine.out_of_memory_kills(tmp_path) == 2
    assert [outcome_of_exit(-9, "rank 0", starved).reason for starved in (True, False)] == ["OutOfMemory", "Killed"]


def test_last_words_fit_a_termination_message():
    metrics = {"reward": 1.0} | {f"eval/a-long-source-name/{n}": 0.123456789 for n in range(250)}
    report = Report(step=7, metrics=metrics, warnings=[f"{n}" * 400 for n in range(10)])
    text = last_words(outcome(Ending.FAILED, "BadData", "the cause: " + '\x01é"' * 100_000), report, Redactor())
    heard = Outcome.model_validate_json(text)
    assert len(text.encode()) <= 4096
    assert heard.message.startswith("the cause: ")
    assert (heard.report.step, heard.report.metrics["reward"]) == (7, 1.0)


def test_last_words_may_quote_text_that_is_not_unicode():
    text = last_words(outcome_of_error(UserError("no file \udcff.jsonl"), "rank 0"), None, Redactor())
    assert Outcome.model_validate_json(text).message.startswith("no file ")


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"cpu.max": "250000 100000"}, 2),
        ({"cpu.max": "10000 100000"}, 1),
        ({"cpu.max": "max 100000"}, 64),
        ({"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
        ({}, 64),
    ],
)
def test_threads_follow_the_cpu_quota(tmp_path, monkeypatch, files, expected):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64))
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert machine.usable_cpus(tmp_path) == expected


def test_steps_are_found_by_bisection_as_by_reading_everything(tmp_path):
    rows = [{"step": step, "text": "é\u2028" * (step * 7 % 23)} for step in range(0, 40, 2) for _ in range(step % 3)]
    path = Path(tmp_path, "samples.jsonl")
    path.write_bytes(b"".join(map(json_line, rows)) + b'{"step": 40, "te')
    for step in range(-1, 42):
        assert [json.loads(line) for _, line in read_steps(path, step, step + 3)] == [
            row for row in rows if step <= row["step"] <= step + 3
        ]
        assert last_step(path, step) == max((row["step"] for row in rows if row["step"] <= step), default=-1)


def test_lines_are_strict_json_and_replies_are_bounded(tmp_path):
    assert json_line({"step": 1, "rewards": {"a": float("nan")}}) == b'{"step": 1, "rewards": {"a": null}}\n'
    path = Path(tmp_path, "samples.jsonl")
    path.write_bytes(json_line({"step": 1, "text": "x" * 300_000}) * 5)
    assert len(read_steps(path, 1, 1)) == 3
