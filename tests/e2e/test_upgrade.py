"""From release 0.1.0's chart and images to these, while its jobs run."""

import numpy as np
import pytest

from tests.e2e import tiny_jobs
from tests.e2e.marks import SLOW
from tests.e2e.release import Release
from tests.e2e.team import RESTRICTED, Team, step_of
from tests.e2e.tiny_jobs import LINGER, metric, tiny_job, weights
from tests.support.cluster.client import run
from tests.support.cluster.images import ROOT

pytestmark = SLOW
RELEASED = "3345089"
STEPS = 80


@pytest.fixture
def old(site, release, tmp_path):
    """The release that the other tests use makes way for it."""
    (source := tmp_path / "source").mkdir()
    run("git", "-C", ROOT, "archive", f"--output={tmp_path}/source.tar", RELEASED)
    run("tar", "-xf", tmp_path / "source.tar", "-C", source)
    parts = {"operator": "operator", "worker": "worker_image"}
    images = [site.publish(f"rljob-{part}", source / folder / "Dockerfile", source) for part, folder in parts.items()]
    old = Release(site.cluster, site.cluster.new_namespace(RESTRICTED), *images, chart=source / "charts/rljob")
    release.uninstall()
    try:
        old.install()
        yield old
    finally:
        old.uninstall()
        release.install()


def test_an_upgrade_restarts_no_job_and_the_new_operator_drives_the_old_workers(
    site, release, old, tiny_files, tmp_path
):
    site.provide_storage()
    team = Team(old)
    team.kubectl("create", "configmap", tiny_jobs.FILES, f"--from-file={tiny_files}")
    settings = {"steps": STEPS, "hooks": LINGER, "allocation": "hf.d1+d1", "backoffLimit": 0}
    _, restarted = jobs = [team.submit(tiny_job(name, "grpo", **settings)) for name in ("kept", "restarted")]
    for job in jobs:
        job.trains_on()
    pods = [{pod["metadata"]["uid"] for pod in job.pods()} for job in jobs]

    Release(site.cluster, old.namespace, release.operator_image, release.worker_image).upgrade()
    for job in jobs:
        job.trains_on(4)
    assert [{pod["metadata"]["uid"] for pod in job.pods()} for job in jobs] == pods

    reached = step_of(restarted.status)
    team.kubectl("delete", "pod", *(pod["metadata"]["name"] for pod in restarted.pods()))
    restarted.until("a restart", lambda status: status["restarts"])
    assert restarted.trains_on()["progress"]["checkpointStep"] >= reached
    assert {pod["spec"]["containers"][0]["image"].partition("@")[0] for pod in restarted.pods()} == {old.worker_image}

    for job in jobs:
        job.hurry()
    assert [job.succeeds()["restarts"] for job in jobs] == [0, 1]
    outputs = [job.download(tmp_path) for job in jobs]
    assert [metric(output, "step") for output in outputs] == 2 * [list(range(1, STEPS + 1))]
    np.testing.assert_equal(*map(weights, outputs))
    team.kubectl("delete", "namespace", team.namespace, "--wait=false")
