"""Whole jobs with generation servers."""

import os
import signal
from pathlib import Path

import psutil
import pytest

from rljob_api.plan import make_plan
from rljob_api.status import Phase
from tests.rollouts.jobs import assert_each_row_trained_once, grpo_spec, oldest_token_ages, run_up_to
from tests.support.jobs import run_job, start_job
from tests.support.servers.environments import generation_for


def scale(job, replicas):
    generation = job.spec.generation.model_copy(update={"replicas": replicas})
    job.spec = job.spec.model_copy(update={"generation": generation})
    job.plan = make_plan(job.spec)


def what_it_learned_from(result):
    return [(line["step"], line["row"], line["completion"]) for line in result.samples]


@pytest.mark.parametrize(
    ("allocation", "sync"), [("hf.d1+d1", "http"), pytest.param("hf.d2m2+d2", "storage", marks=pytest.mark.slow)]
)
def test_a_synchronous_job_trains_as_on_shared_devices(tmp_path, allocation, sync):
    evaluation = {"data": {"train": [{"path": "rows.jsonl"}], "eval": [{"path": "rows.jsonl", "limit": 3}]}}
    shared = run_job(grpo_spec(tmp_path, "d1", **evaluation), tmp_path, "shared")
    result = run_job(grpo_spec(tmp_path, allocation, generation={"weightSync": sync}, **evaluation), tmp_path)

    assert what_it_learned_from(result) == what_it_learned_from(shared)
    for key in ("grad_norm", "reward", "eval/reward"):
        assert result.metrics[-1][key] == pytest.approx(shared.metrics[-1][key], rel=1e-3)
    assert {line["staleness"] for line in result.metrics if line["step"]} == {0}
    assert not list(result.folder.glob("weights/*"))


def test_staleness_stays_bounded_and_no_row_is_skipped_across_a_restart(tmp_path):
    spec = grpo_spec(tmp_path, staleness=2, steps=12, backoffLimit=1, checkpoint={"everySteps": 4})
    run_up_to(tmp_path, 6)
    with start_job(spec, tmp_path) as job:
        job.until(lambda: job.status.progress.step == 6 and job.status.progress.checkpoint_step == 4)
        server = job.worker("generation").process.pid
        job.worker().process.send_signal(signal.SIGKILL)
        job.until(lambda: job.status.restarts == 1)
        run_up_to(tmp_path, 11)
        job.until_step(11)
        assert job.worker("generation").process.pid == server
        run_up_to(tmp_path, 12)
        result = job.finish()

    assert_each_row_trained_once(result, epochs=2)
    assert max(oldest_token_ages(result)) == 2
    # The server held step 6 of the abandoned attempt. No token may come from that future.
    assert all(line["versions"][1] < line["step"] for line in result.samples)
    assert result.metrics[4]["logprob_mismatch"] < 1e-4


def test_with_no_server_the_trainer_waits_says_so_and_can_be_stopped(tmp_path):
    spec = grpo_spec(tmp_path, steps=6)
    run_up_to(tmp_path, 2)
    with start_job(spec, tmp_path) as job:
        job.until_step(2)
        scale(job, 0)
        job.until(lambda: not any(worker.role == "generation" for worker in job.workers))
        run_up_to(tmp_path, 6)
        job.until(lambda: job.status.reason == "WaitingForServers")
        job.suspend()
        stopped = job.finish(check=False).status
    assert (stopped.phase, stopped.progress.checkpoint_step) == (Phase.SUSPENDED, stopped.progress.step)
    assert_each_row_trained_once(run_job(spec, tmp_path), epochs=1)


def kill_during_a_transfer(job, folder):
    """Lets the job go on a step at a time, until the server is caught with part of a version."""
    server = job.worker("generation")
    staged, group = Path(server.assignment.scratch, "weights"), server_group(server)
    while True:
        step = job.status.progress.step + 1
        run_up_to(folder, step)
        version = staged / f"{job.worker().assignment.attempt}-{step}"
        while not version.exists():
            os.sched_yield()
        os.killpg(group, signal.SIGSTOP)
        if not (version / "manifest.json").exists():
            return os.killpg(group, signal.SIGKILL)
        os.killpg(group, signal.SIGCONT)
        job.until_step(step)


def server_group(worker):
    """The process group of the server and its ranks, below its supervisor."""
    return psutil.Process(worker.process.pid).children()[0].pid


@pytest.mark.slow
def test_servers_come_die_hang_and_go_and_every_row_is_trained_once(tmp_path):
    generation = {"replicas": 3, "timeoutSeconds": 10}
    spec = grpo_spec(tmp_path, staleness=1, steps=48, generation=generation, sampling={"maxNewTokens": 100})

    def go_on(steps):
        target = job.status.progress.step + steps
        run_up_to(tmp_path, target)
        job.until_step(target)

    def go_on_until_there_are(servers):
        job.until(lambda: job.status.ready_replicas == servers)
        go_on(2)
        while job.result.metrics[-1]["fleet/servers"] != servers:
            go_on(1)

    run_up_to(tmp_path, 0)
    with start_job(spec, tmp_path) as job:
        job.tick()  # the trainer learns all three ports
        scale(job, 1)
        go_on_until_there_are(1)
        scale(job, 3)
        go_on_until_there_are(3)
        os.killpg(server_group(job.worker("generation", 1)), signal.SIGKILL)
        frozen = server_group(job.worker("generation", 2))
        os.killpg(frozen, signal.SIGSTOP)
        go_on(3)
        os.killpg(frozen, signal.SIGCONT)
        kill_during_a_transfer(job, tmp_path)
        go_on(2)
        go_on_until_there_are(3)
        scale(job, 1)
        go_on_until_there_are(1)
        run_up_to(tmp_path, 48)
        result = job.finish()

    assert result.status.restarts == 0
    assert_each_row_trained_once(result, epochs=8)
    assert max(oldest_token_ages(result)) == 1


@pytest.mark.slow
@pytest.mark.parametrize("allocation", ["{}.d1+d1", "d1"], ids=["decoupled", "shared"])
@pytest.mark.parametrize("backend", ["vllm", "sglang"])
def test_a_job_completes_on_a_makers_server(tmp_path, backend, allocation):
    result = run_job(grpo_spec(tmp_path, allocation.format(backend), generation=generation_for(backend)), tmp_path)
    assert [line["step"] for line in result.metrics] == [1, 2, 3, 4]
    assert all(line["grad_norm"] > 0 and line["logprob_mismatch"] < 1e-4 for line in result.metrics)
    assert set(oldest_token_ages(result)) == {0}


@pytest.mark.slow
def test_two_servers_that_get_no_seeds_do_not_draw_alike(tmp_path):
    spec = grpo_spec(tmp_path, "vllm.d2+d1", staleness=1, generation=generation_for("vllm"))
    completions = [line["completion"] for line in run_job(spec, tmp_path).samples if len(line["completion"]) > 5]
    assert len(set(completions)) == len(completions) > 20


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "sync"), [("hf", "storage"), ("vllm", "http"), ("sglang", "http")])
def test_with_lora_only_the_adapters_travel(tmp_path, backend, sync):
    spec = grpo_spec(tmp_path, f"{backend}.d1+d2", generation=generation_for(backend) | {"weightSync": sync})
    spec["models"]["actor"] |= {"lora": {"rank": 2}, "optimizer": {"learningRate": 1e-2}}
    first, *later = run_job(spec, tmp_path).metrics
    assert all(line["grad_norm"] > 0 and line["logprob_mismatch"] < 1e-4 for line in (first, *later))
    assert all(0 < line["fleet/published_bytes"] < first["fleet/published_bytes"] / 20 for line in later)
