"""Where a job's output folder is, and how a pod sees it. A folder on a claim is written pvc://CLAIM/PATH."""

from rljob_api.protocol import WorkerRole
from rljob_api.spec import RLJobSpec
from rljob_operator.jobs.config import Storage
from rljob_operator.jobs.job import Job
from rljob_operator.kube.kinds import Object

_CLAIM_SCHEME = "pvc://"


def output_uri(job: Job) -> str:
    """It holds the UID, so that a new job of the same name never finds an old one's checkpoints."""
    storage, stem = job.spec.storage, job.names.stem
    return f"{storage.uri.rstrip('/')}/{stem}" if storage.uri else f"{_CLAIM_SCHEME}{storage.claim_name or stem}/{stem}"


def claim_of(uri: str) -> str | None:
    return uri.removeprefix(_CLAIM_SCHEME).partition("/")[0] if uri.startswith(_CLAIM_SCHEME) else None


def new_claim(job: Job, defaults: Storage) -> Object | None:
    """It has no owner, and so outlives the job."""
    storage = job.spec.storage
    if storage.uri or storage.claim_name:
        return None
    spec = {
        "accessModes": storage.access_modes or defaults.access_modes,
        "resources": {"requests": {"storage": storage.size or defaults.size}},
        "storageClassName": defaults.storage_class_name or None,
    }
    if storage.storage_class_name is not None:
        spec["storageClassName"] = storage.storage_class_name
    metadata = job.names.metadata(job.names.stem, owned=False)
    return {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata, "spec": spec}


def inputs_of(spec: RLJobSpec, job_outputs: dict[str, str]) -> list[str]:
    """The other jobs' output folders that this one reads."""
    return [*job_outputs.values(), *([spec.resume_from.path] if spec.resume_from else [])]


class Mounts:
    """The job's own claim is at /storage, and those that it only reads are under /claims."""

    def __init__(self, output: str) -> None:
        self._own = claim_of(output)
        self._output = output

    def path(self, uri: str) -> str:
        claim = claim_of(uri)
        return uri if claim is None else self._mount_path(claim) + uri.removeprefix(_CLAIM_SCHEME + claim)

    def volumes(self, spec: RLJobSpec, role: WorkerRole, job_outputs: dict[str, str]) -> list[tuple[Object, Object]]:
        """Each as a volume and its mount. A server has none unless its weights come that way: it may run anywhere."""
        if role == "trainer":
            uris = [self._output, *inputs_of(spec, job_outputs)]
        else:
            uris = [self._output] if spec.generation.weight_sync == "storage" else []
        claims = dict.fromkeys(filter(None, map(claim_of, uris)))
        return [
            (
                {"name": name, "persistentVolumeClaim": {"claimName": claim}},
                {"name": name, "mountPath": self._mount_path(claim), "readOnly": claim != self._own},
            )
            for index, claim in enumerate(claims)
            for name in ["storage" if claim == self._own else f"input-{index}"]
        ]

    def _mount_path(self, claim: str) -> str:
        return "/storage" if claim == self._own else f"/claims/{claim}"
