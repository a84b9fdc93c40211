"""How whole jobs meet stops, errors, stalls and a full disk."""

import ctypes
import multiprocessing
import os
import signal
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
import transformers

from rljob_api.status import Phase
from tests.support.cluster.programs import unavailable
from tests.support.jobs import run_job, start_job
from tests.support.runs.specs import (
    GRPO,
    SFT,
    TWO_PODS,
    assert_no_process_left,
    assert_same_run,
    checkpoints_of,
    hold_before,
    release,
    weights_of,
)

NO_CHECKPOINTS = {"checkpoint": {"everySteps": 100}}
CLONE_NEWUSER, CLONE_NEWNS = 0x10000000, 0x20000


def test_preempting_one_pod_at_an_epochs_end_checkpoints_all_and_costs_no_retry(folder):
    spec = SFT | TWO_PODS | NO_CHECKPOINTS
    unbroken = run_job(spec, folder, "unbroken")
    with start_job(spec, folder) as job:
        hold_before(job, folder, 3)
        job.worker(number=1).process.send_signal(signal.SIGTERM)
        job.until(lambda: "asked to stop" in job.result.log)
        release(folder)
        result = job.finish()

    assert (result.status.restarts, result.status.failures) == (1, 0)
    assert checkpoints_of(result.folder) == ["step-000003-attempt-0"]
    assert_same_run(result, unbroken)


def test_a_failed_rank_restarts_all_and_the_status_has_its_cause(folder):
    with start_job(SFT | TWO_PODS | {"backoffLimit": 1}, folder) as job:
        hold_before(job, folder, 4)
        (rank,) = psutil.Process(job.worker(number=1).process.pid).children()[0].children()
        rank.kill()
        release(folder)
        result = job.finish()

    assert (result.status.restarts, result.status.failures) == (1, 1)
    assert result.status.last_failure.reason == "Killed"
    assert "rank 1 was ended by signal 9" in result.status.last_failure.message
    assert [line["step"] for line in result.metrics] == [1, 2, 3, 4, 5, 6]


def test_a_users_error_fails_at_once_with_its_own_cause_and_no_secret(folder):
    (folder / "always-at-3").write_text("raise KeyError(os.environ['GRADER'] + ' https://me:pw@host/x?key=abc')")
    secret = {"kind": "Secret", "metadata": {"name": "keys"}, "stringData": {"GRADER": "very-private-words"}}
    spec = SFT | TWO_PODS | {"backoffLimit": 3, "envFrom": [{"secretRef": {"name": "keys"}}]}

    result = run_job(spec, folder, others=[secret], check=False)

    assert (result.status.phase, result.status.reason, result.status.restarts) == (Phase.FAILED, "UserCodeFailed", 0)
    assert "spec.hooks.beforeStep" in result.status.message
    assert "<$GRADER>" in result.status.message
    written = b"".join(path.read_bytes() for path in result.folder.rglob("*") if path.is_file())
    assert not [text for text in (b"very-private-words", b"me:pw", b"key=abc") if text in written]
    assert_no_process_left(folder)


@pytest.mark.slow
def test_a_stalled_job_is_restarted_and_the_log_shows_where_it_was(folder):
    (folder / "once-at-4").write_text("time.sleep(3600)")
    result = run_job(SFT | {"stallSeconds": 10, "backoffLimit": 3}, folder)
    assert result.status.last_failure.reason == "Stalled"
    assert "in before_step" in result.log
    assert [line["step"] for line in result.metrics] == [1, 2, 3, 4, 5, 6]


SLOW_LOSS = """
import time
from rljob_worker.algorithms.sft import Sft

class Slow(Sft):
    def loss(self, batch, outputs):
        time.sleep(4)
        return super().loss(batch, outputs)
"""


@pytest.mark.slow
def test_an_update_that_is_longer_than_the_stall_limit_is_no_stall(folder):
    (folder / "slow.py").write_text(SLOW_LOSS)
    changes = {"algorithm": {"name": "slow:Slow", "calls": ["actor_train"]}, "steps": 1, "batchSize": 4}
    [line] = run_job(SFT | changes | {"stallSeconds": 10, "maxTokensPerMicroBatch": 1}, folder).metrics
    assert line["time/actor_train"] > 10


@pytest.mark.slow
def test_servers_stay_up_through_a_trainer_restart_and_get_the_restored_weights(folder):
    spec = GRPO | {"allocation": "hf.d1m1p1+d1m1p1", "backoffLimit": 1, "checkpoint": {"everySteps": 3}}
    with start_job(spec, folder) as job:
        hold_before(job, folder, 6)
        job.until(lambda: job.status.progress.checkpoint_step == 3)
        server = job.worker("generation")
        job.worker().kill()
        job.until(lambda: job.status.restarts == 1)
        job.until(lambda: job.worker().assignment.attempt == 1)
        hold_before(job, folder, 6)
        assert job.worker("generation") is server
        release(folder)
        result = job.finish()

    assert [line["step"] for line in result.metrics] == [1, 2, 3, 4, 5, 6]
    assert max(line["logprob_mismatch_max"] for line in result.metrics) < 1e-4
    assert_no_process_left(folder)


def test_exports_load_and_a_resume_on_another_layout_goes_on_alike(folder):
    first = run_job(SFT | {"checkpoint": {"everySteps": 3, "exportEverySteps": 3}}, folder, "first")
    second = run_job(SFT | {"allocation": "d1m2p1", "resumeFrom": {"path": "first", "step": 3}}, folder)

    assert second.metrics[:3] == first.metrics[:3]
    assert [line["loss"] for line in second.metrics] == pytest.approx([line["loss"] for line in first.metrics], 1e-4)
    torch.testing.assert_close(weights_of(second.folder), weights_of(first.folder), rtol=0, atol=1e-3)
    torch.testing.assert_close(weights_of(first.folder, "exports/step-6"), weights_of(first.folder), rtol=0, atol=0)
    exported = transformers.AutoModelForCausalLM.from_pretrained(first.folder / "exports/step-3")
    assert exported.lm_head.weight is exported.model.embed_tokens.weight
    assert transformers.AutoTokenizer.from_pretrained(first.folder / "exports/step-3").chat_template


def test_a_full_disk_fails_the_job_and_leaves_the_last_checkpoint_whole(folder):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        seen = pool.submit(fill_a_small_disk, folder).result()
    if seen is None:
        unavailable("a small disk needs a user namespace to mount it in")
    status, left, log = seen
    assert (status.phase, status.reason, status.restarts) == (Phase.FAILED, "DiskFull", 0)
    assert left == ["step-000002-attempt-0"]
    assert "resumed from" in log


def fill_a_small_disk(folder):
    libc, disk, user, group = ctypes.CDLL(None), folder / "disk", os.getuid(), os.getgid()
    disk.mkdir()
    try:
        if libc.unshare(CLONE_NEWUSER | CLONE_NEWNS):
            return None
        for name, text in {"setgroups": "deny", "uid_map": f"0 {user} 1", "gid_map": f"0 {group} 1"}.items():
            Path("/proc/self", name).write_text(text)
    except (AttributeError, OSError):
        return None
    if libc.mount(b"tmpfs", bytes(disk), b"tmpfs", 0, b"size=4m"):
        return None
    spec = SFT | {"backoffLimit": 3, "checkpoint": {"everySteps": 2, "keep": 1}}
    with start_job(spec, folder, "disk/output") as job:
        hold_before(job, folder, 3)
        job.until(lambda: job.status.progress.checkpoint_step == 2)
        (disk / "ballast").write_bytes(bytes(psutil.disk_usage(str(disk)).free - 100_000))
        release(folder)
        failed = job.finish(check=False)
    left = checkpoints_of(failed.folder)
    (disk / "ballast").unlink()
    return failed.status, left, run_job(spec, folder, "disk/output").log
