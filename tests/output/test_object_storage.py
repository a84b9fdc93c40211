"""An output folder in S3, on a real SeaweedFS server."""

import os
from contextlib import suppress

import fsspec
import pytest
import torch
from s3fs import S3FileSystem

from rljob_api.errors import UserError
from rljob_worker.output.store import Store
from rljob_worker.weights.transfer import StoredVersions
from tests.support.cluster.waiting import wait_for
from tests.support.jobs import Result, run_job, start_job
from tests.support.object_storage import running_s3
from tests.support.runs.specs import SFT, TWO_PODS, assert_same_run, checkpoints_of, hold_before, release, weights_of
from tests.training.test_shipping import exported
from tests.training.test_steering import at_rate

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def bucket(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, running_s3(tmp_path_factory.mktemp("seaweedfs")) as variables:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in variables.items():
            patch.setenv(name, value)
        wait_for(make_bucket, "SeaweedFS", timeout=300)
        yield


def make_bucket():
    storage = fsspec.filesystem("s3", skip_instance_cache=True)
    with suppress(Exception):
        storage.mkdirs("runs", exist_ok=True)
        return storage.pipe_file("runs/ready", b"yes") or True
    return False


def download(uri, target):
    store = Store(uri)
    for name in store.files():
        Store(str(target)).copy_from(store, name)
    return Result(None, target)


def test_a_job_in_s3_resumes_past_a_corrupt_checkpoint_and_feeds_other_jobs(folder, monkeypatch):
    monkeypatch.chdir(folder)
    spec, store = SFT | TWO_PODS, Store("s3://runs/first")
    unbroken = run_job(spec, folder, "unbroken")
    with start_job(spec, folder, store.location) as job:
        hold_before(job, folder, 6)
        job.until(lambda: job.status.progress.checkpoint_step == 4)
    store.write("checkpoints/step-000004-attempt-0/__1_0.distcp", b"rotten")
    release(folder)

    status = run_job(spec, folder, store.location).status

    assert any("step 4" in warning for warning in status.warnings)
    copy = download(store.location, folder / "copy")
    assert_same_run(copy, unbroken)
    assert checkpoints_of(copy.folder) == ["step-000004-attempt-1", "step-000006-attempt-1"]

    resumed = run_job(spec | {"resumeFrom": {"path": store.location, "step": 4}}, folder, "resumed")
    assert_same_run(resumed, unbroken)
    following = SFT | {"steps": 1, "models": {"actor": {"fromJob": "first"}}}
    follower = run_job(following, folder, "s3://runs/second")
    assert follower.status.progress.metrics["loss"] < unbroken.metrics[0]["loss"]

    with start_job(following, folder, "s3://runs/second") as again:
        assert (again.start.finished, again.start.warnings) == (True, ())
    Store("s3://runs").remove("first")
    run_job(SFT | {"steps": 1}, folder, store.location)
    with pytest.raises(UserError, match="the model of first"):
        run_job(following, folder, "s3://runs/second")


def test_an_object_appears_whole_or_not_at_all_and_only_one_job_claims_a_name():
    store = Store("s3://runs/objects")
    with suppress(InterruptedError), store.writing("torn") as file:
        file.write(bytes(60 << 20))
        raise InterruptedError
    store.write("claim", b"first", only_if_new=True)
    store.write("claim-2/inside", b"")
    with pytest.raises(FileExistsError):
        store.write("claim", b"second", only_if_new=True)
    assert (store.children(), store.read("claim")) == (["claim", "claim-2"], b"first")
    store.remove("claim")
    assert store.files() == ["claim-2/inside"]


def test_wrong_credentials_fail_at_once(folder, monkeypatch):
    monkeypatch.chdir(folder)
    wrong = [{"name": "AWS_SECRET_ACCESS_KEY", "value": "not-the-key"}]
    status = run_job(SFT | {"env": wrong, "backoffLimit": 3}, folder, "s3://runs/third", check=False).status
    assert (status.reason, status.restarts) == ("StorageUnusable", 0)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-key")
    with pytest.raises(UserError, match="s3://runs/third cannot be used"):
        run_job(SFT, folder, "s3://runs/third")


def test_weights_are_stored_with_no_request_about_the_bucket_itself(tmp_path, monkeypatch):
    """Credentials that are confined to a prefix are refused those."""
    calls, call = [], S3FileSystem._call_s3
    monkeypatch.setattr(
        S3FileSystem, "_call_s3", lambda fs, name, *a, **k: calls.append(name) or call(fs, name, *a, **k)
    )
    (tmp_path / "part").write_bytes(b"weights")
    StoredVersions("s3://runs/prefix").put("0-1", tmp_path)
    assert calls == ["put_object"]
    assert Store("s3://runs/prefix").exists("weights/0-1/part")


def test_a_job_in_object_storage_is_extended_from_its_weights_and_exported(folder):
    spec, uri = SFT | {"checkpoint": {"everySteps": 100}}, "s3://runs/shipped"
    run_job(spec | at_rate(0.01) | {"steps": 1}, folder, uri)
    first = weights_of(exported(uri, folder / "first"), "")
    assert "optimizer starts anew" in run_job(spec | at_rate(0.0) | {"steps": 2}, folder, uri).status.warnings[0]
    torch.testing.assert_close(weights_of(exported(uri, folder / "second"), ""), first, rtol=0, atol=0)
    assert "after 2 steps" in (folder / "second/README.md").read_text()
