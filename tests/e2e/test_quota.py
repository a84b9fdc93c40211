"""A namespace whose quota demands requests."""

import pytest

from tests.e2e.marks import SLOW
from tests.e2e.tiny_jobs import tiny_job

pytestmark = SLOW


@pytest.fixture
def restored(release):
    yield release
    release.upgrade()


def test_a_quota_takes_the_pods_once_their_requests_are_derived(restored, tiny_team):
    hard = {"requests.memory": "32Gi", "requests.ephemeral-storage": "32Gi"}
    tiny_team.apply({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "team"}, "spec": {"hard": hard}})
    tiny_team.kubectl("wait", "--for=jsonpath={.status.used}", "quota/team")
    # The estimate for so long a micro-batch is more than the least that a pod requests.
    job = tiny_team.submit(
        tiny_job("sized", "grpo", allocation="hf.d1+d1", maxTokensPerMicroBatch=400_000, backoffLimit=0)
    )
    assert (
        "deriveResources" in job.until("a refusal", lambda status: status["reason"] == "ResourcesRequired")["message"]
    )

    restored.upgrade("--set=worker.deriveResources=true")
    status = job.succeeds()
    assert (status["restarts"], status["failures"]) == (1, 0)
    (trainer,) = job.pods("trainer")
    memory = trainer["spec"]["containers"][0]["resources"]["requests"]["memory"]
    assert int(memory.removesuffix("Gi")) << 30 == status["needs"]["trainer"]["memory"] > 2 << 30
