"""The newest that the operator has seen of each job and pod, from watches, reads and its own writes."""

from collections import deque

from rljob_operator.jobs.job import Job
from rljob_operator.jobs.names import Key
from rljob_operator.jobs.pod import Pod
from rljob_operator.kube.kinds import Object


class Cache:
    """It may lag, but never goes back: an older version, or a deleted object, does not come in again."""

    def __init__(self) -> None:
        self.jobs: dict[Key, Job] = {}
        self.pods: dict[Key, dict[str, Pod]] = {}  # by the job that their label names, then by UID
        self._deleted: deque[set[str]] = deque([set(), set()], maxlen=2)

    def put_job(self, body: Object) -> bool:
        """Whether it was news."""
        metadata = body["metadata"]
        key = Key(metadata["namespace"], metadata["name"])
        known = self.jobs.get(key)
        if not self._is_news(metadata, known):
            return False
        self.jobs[key] = Job.read(body, known)
        return True

    def put_pod(self, key: Key, body: Object) -> bool:
        if not self._is_news(body["metadata"], self.pods.get(key, {}).get(body["metadata"]["uid"])):
            return False
        self.pods.setdefault(key, {})[body["metadata"]["uid"]] = Pod.read(body)
        return True

    def remove(self, key: Key, uid: str) -> None:
        """Forgets a job or one of its pods."""
        self._deleted[-1].add(uid)
        if key in self.jobs and self.jobs[key].uid == uid:
            del self.jobs[key]
        if self.pods.get(key, {}).pop(uid, None) and not self.pods[key]:
            del self.pods[key]

    def pods_of(self, job: Job) -> list[Pod]:
        """Anyone can set a label, so only the owner's UID makes a pod the job's."""
        return [pod for pod in self.pods.get(job.key, {}).values() if pod.owner_uid == job.uid]

    def forget_old_deletions(self) -> None:
        self._deleted.append(set())

    def _is_news(self, metadata: Object, known: Job | Pod | None) -> bool:
        if any(metadata["uid"] in deleted for deleted in self._deleted):
            return False
        return known is None or int(metadata["resourceVersion"]) > known.version
