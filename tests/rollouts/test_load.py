"""What the trainer reports of its fleet, by hand and in real jobs."""

import json
import urllib.request

import pytest

from rljob_api.protocol import METRICS_ROUTE
from rljob_worker.rollouts.load import LoadMeter, Timing
from tests.rollouts.jobs import grpo_spec
from tests.support.jobs import read_rows, start_job

SLOW_CODE = """
import pathlib, time

def slow(completions, **_):
    time.sleep(0.3)
    return [len(text) for text in completions]

def dawdle(step, **_):
    time.sleep(6 * pathlib.Path("dawdle").exists())
"""


def group(started, *calls):
    timing = Timing(started, longest_sample=sum(tokens for *_, tokens in calls), fastest_token_seconds=started / 2100)
    for call in calls:
        timing.add_call(*call)
    return timing


def test_tools_and_rewards_do_not_count_as_generating_and_a_new_size_starts_anew():
    reports = []
    meter = LoadMeter(reports.append)
    meter.note_servers(2, now=100)
    meter.note_batch([group(99, (99, 105, 10))], asked_at=99, now=105)
    assert [(load.servers, load.batches) for load in reports] == [(2, 0)]

    with_a_tool = group(105, (105, 107, 20), (117, 121, 20))
    meter.note_batch([group(105, (105, 109, 80)), with_a_tool, group(105)], asked_at=110, now=125)
    load = reports[-1]
    assert (load.seconds, load.waiting_seconds, load.late_seconds, load.early_seconds) == (20, 15, 11, 0)
    assert (load.generating_seconds, load.longest_tokens) == (6, 40)
    assert (load.token_seconds, load.fastest_token_seconds) == (10 / 120, 0.05)

    meter.note_batch([group(110, (110, 120, 10))], asked_at=130, now=135)
    load = reports[-1]
    assert (load.batches, load.late_seconds, load.early_seconds, load.fastest_token_seconds) == (2, 5.5, 5, 0.05)

    meter.note_weights(True, now=135)
    meter.note_weights(False, now=138)
    meter.note_batch([group(125, (125, 139, 10))], asked_at=136, now=139)
    assert reports[-1].generating_seconds == (6 + 10 + 14 - 3) / 3

    meter.note_servers(3, now=140)
    meter.note_batch([group(130, (130, 150, 10))], asked_at=141, now=150)
    assert (reports[-1].servers, reports[-1].batches) == (3, 0)


def load_of(job):
    report = job.workers and job.worker().state.report
    return report and report.load


@pytest.mark.slow
def test_a_real_job_with_a_slow_reward_gets_no_further_server(tmp_path):
    (tmp_path / "slow.py").write_text(SLOW_CODE)
    rewards = [{"type": "python", "function": "slow.py:slow", "concurrency": 1}]
    spec = grpo_spec(tmp_path, staleness=2, steps=1000, rewards=rewards, generation={"autoscale": {"maxReplicas": 3}})
    with start_job(spec, tmp_path) as job:
        job.until(lambda: job.status.autoscale and job.status.autoscale.reason, "a decision")
        assert (job.status.autoscale.reason, job.status.replicas) == ("SlowRewardsOrTools", 1)


@pytest.mark.slow
def test_a_local_run_grows_shrinks_and_exports_its_backlog(tmp_path):
    (tmp_path / "slow.py").write_text(SLOW_CODE)
    spec = grpo_spec(tmp_path, staleness=1, steps=1000, batchSize=8, hooks={"beforeStep": "slow.py:dawdle"})
    # With room for one sample at a time, generating takes far longer than training.
    spec |= {"sampling": {"maxNewTokens": 24}, "generation": {"autoscale": {"maxReplicas": 2}, "maxCacheTokens": 48}}
    spec["models"]["actor"]["optimizer"]["learningRate"] = 1e-6

    def backlog():
        url = f"http://127.0.0.1:{job.worker().assignment.port}{METRICS_ROUTE}"
        request = urllib.request.Request(url, headers={"Authorization": f"Bearer {job.token}"})
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            (line,) = (line for line in reply if line.startswith(b"rljob_trainer_backlog_samples"))
        return json.loads(line.split()[-1])

    with start_job(spec, tmp_path) as job:
        job.until_step(1)
        assert 0 < job.until(backlog, "a backlog") <= 2 * 8 * 2
        job.until(lambda: load_of(job).servers == 2, "two servers in service")
        (tmp_path / "dawdle").touch()
        job.until(lambda: load_of(job).servers == 1 and len(job.workers) == 2, "one server")
        job.until_step(job.status.progress.step + 2)
        moves = [event["reason"] for event in read_rows(job.home / "events.jsonl") if "Scaled" in event["reason"]]
        assert (moves, job.status.restarts) == (["ScaledUp", "ScaledDown"], 0)
