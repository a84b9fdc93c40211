"""The names and labels of a job's objects. All follow from the job, so nothing is ever made twice."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from rljob_api.lifecycle import WorkerId
from rljob_api.spec.job import API_VERSION, GROUP, KIND

JOB_LABEL = f"{GROUP}/job"
UID_LABEL = f"{GROUP}/uid"
ROLE_LABEL = f"{GROUP}/role"
INDEX_LABEL = f"{GROUP}/index"
ATTEMPT_LABEL = f"{GROUP}/attempt"
KUEUE_GROUP_LABEL = "kueue.x-k8s.io/pod-group-name"


class Key(NamedTuple):
    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


@dataclass(frozen=True)
class Names:
    namespace: str
    name: str
    uid: str

    @property
    def stem(self) -> str:
        """Names all but the pods. With the UID in it, an object of this name cannot be another job's."""
        return f"{self.name}-{self.uid[:8]}"

    @property
    def servers(self) -> str:
        return f"{self.stem}-servers"

    def files(self, index: int) -> str:
        return f"{self.stem}-files-{index}"

    def gang(self, attempt: int) -> str:
        return f"{self.stem}-{attempt}"

    def pod(self, worker: WorkerId) -> str:
        return f"{self.name}-{worker.role}-{worker.attempt}-{worker.number}"

    @property
    def labels(self) -> dict[str, str]:
        return {JOB_LABEL: self.name, UID_LABEL: self.uid}

    @property
    def reference(self) -> dict[str, str]:
        return {"apiVersion": API_VERSION, "kind": KIND, "name": self.name, "uid": self.uid}

    def metadata(self, name: str, owned: bool = True) -> dict[str, Any]:
        owners = [{**self.reference, "controller": True, "blockOwnerDeletion": True}] if owned else []
        return {"namespace": self.namespace, "name": name, "labels": self.labels, "ownerReferences": owners}
