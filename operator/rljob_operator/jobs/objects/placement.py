"""Where a pod should go: near its attempt's other trainers, and away from the nodes that the job avoids."""

from rljob_api.lifecycle import WorkerId
from rljob_operator.jobs.job import Job
from rljob_operator.jobs.names import ATTEMPT_LABEL, ROLE_LABEL, UID_LABEL
from rljob_operator.jobs.objects.overlay import overlay
from rljob_operator.kube.kinds import Object

_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def closeness(job: Job, worker: WorkerId, topology_keys: list[str]) -> Object:
    """A pod template. A node that shares a smaller domain shares the larger ones too, and so scores higher."""
    if worker.role != "trainer" or job.plan.trainer_pods == 1 or not topology_keys:
        return {}
    peers = {"matchLabels": {UID_LABEL: job.uid, ROLE_LABEL: "trainer", ATTEMPT_LABEL: str(worker.attempt)}}
    terms = [{"weight": 10, "podAffinityTerm": {"labelSelector": peers, "topologyKey": key}} for key in topology_keys]
    return {"spec": {"affinity": {"podAffinity": {_PREFERRED: terms}}}}


def away_from_avoided_nodes(pod: Object, job: Job) -> Object:
    """Mere suspicion is only a preference, so that it never keeps a job from running."""
    suspect, barred = (
        [_not(each.name) for each in job.status.avoided_nodes if each.barred is bar] for bar in (False, True)
    )
    if suspect:
        preferences = [{"weight": 100, "preference": {"matchFields": [each]}} for each in suspect]
        pod = overlay(pod, {"spec": {"affinity": {"nodeAffinity": {_PREFERRED: preferences}}}})
    if barred:
        pod = overlay(pod, {"spec": {"affinity": {"nodeAffinity": {_REQUIRED: {}}}}})
        required = pod["spec"]["affinity"]["nodeAffinity"][_REQUIRED]
        # A node need match only one term, so each of them must exclude it.
        terms = required.get("nodeSelectorTerms") or [{}]
        required["nodeSelectorTerms"] = [overlay(term, {"matchFields": barred}) for term in terms]
    return pod


def _not(node: str) -> Object:
    return {"key": "metadata.name", "operator": "NotIn", "values": [node]}
