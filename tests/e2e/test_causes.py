"""What a real kubelet and scheduler say of a pod that cannot run shows in `kubectl describe rljob`."""

from tests.e2e.marks import SLOW
from tests.e2e.tiny_jobs import tiny_job

pytestmark = SLOW


def pod_spec(**spec):
    return {"trainer": {"template": {"spec": spec}}}


# For each job: its settings, and words that must be in its status.
CAUSES = {
    "no-node": (pod_spec(nodeSelector={"rljob.dev/nowhere": "true"}), "node affinity/selector"),
    "no-image": ({"image": "localhost/no-such-image:1"}, "no-such-image"),
    "no-secret": ({"envFrom": [{"secretRef": {"name": "no-such-secret"}}]}, "no-such-secret"),
    "no-files": ({"files": ["no-such-files"]}, "no-such-files"),
    "no-volume": ({"storage": {"storageClassName": "no-such-class"}}, "unbound"),
    "no-memory": (pod_spec(containers=[{"name": "worker", "resources": {"limits": {"memory": "150Mi"}}}]), "memory"),
}


def test_each_cause_is_named(tiny_team):
    jobs = [tiny_team.submit(tiny_job(name, "sft", backoffLimit=0, **spec)) for name, (spec, _) in CAUSES.items()]
    for job, (_, words) in zip(jobs, CAUSES.values(), strict=True):
        job.until(f"a message with `{words}`", lambda status, words=words: words in status["message"])
        assert words in " ".join(tiny_team.kubectl("describe", "rljob", job.name).stdout.split())
