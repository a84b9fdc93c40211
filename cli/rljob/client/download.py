"""Copies a finished job's model to this machine, from object storage or, through a short-lived pod, from a claim."""

import io
import shutil
import tarfile
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rljob_api.errors import UserError
from rljob_api.lifecycle import WorkerId
from rljob_api.spec.pods import WORKER_CONTAINER
from rljob_api.status import JobStatus, Phase
from rljob_operator.jobs.history import Json, names_of
from rljob_operator.kube.client import Kube
from rljob_operator.kube.errors import ApiError
from rljob_operator.kube.exec import output_of
from rljob_operator.kube.kinds import PODS

_MODEL = "model"
_CLAIM_SCHEME = "pvc://"
_MOUNT = "/storage"
_START_SECONDS = 900
_POD_SECONDS = 12 * 3600  # it ends by itself, should this process be killed


def download(kube: Kube, job: Json, target: Path) -> Path:
    """The folder appears whole or not at all."""
    name, status = job["metadata"]["name"], JobStatus.model_validate(job.get("status") or {})
    if status.phase is not Phase.SUCCEEDED or not status.output_uri:
        raise UserError(f"{name} is {status.phase}, and only a job that has succeeded has a model. See `rljob watch`.")
    if job["spec"]["algorithm"]["name"] == "eval":
        raise UserError(f"{name} only evaluated a model, and wrote none. Its results are in {status.output_uri}.")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{target} exists already. Remove it, or name another folder.")
    try:
        target.absolute().parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".download-", dir=target.absolute().parent) as staging:
            if status.output_uri.startswith(_CLAIM_SCHEME):
                _from_claim(kube, job, status, Path(staging))
            else:
                _from_storage(f"{status.output_uri}/{_MODEL}", Path(staging, _MODEL))
            Path(staging, _MODEL).replace(target)
    except (OSError, tarfile.TarError) as error:
        raise UserError(f"{status.output_uri}/{_MODEL} could not be copied to {target}: {error}") from None
    return target


def _from_storage(uri: str, folder: Path) -> None:
    try:
        from rljob_worker.output.store import Store
    except ImportError:
        raise UserError(f'Reading {uri} needs fsspec and its driver. For S3: pip install ".[s3]"') from None
    store, local = Store(uri), Store(str(folder))
    try:
        names = store.files()
        for name in names:
            if ".." in Path(name).parts:
                raise OSError(f"it holds a file named {name}")
            local.copy_from(store, name)
    except Exception as error:  # each storage driver has errors of its own
        raise OSError(f"{error}. This machine needs its own credentials for that storage.") from None
    if not names:
        raise OSError("there is nothing there.")


def _from_claim(kube: Kube, job: Json, status: JobStatus, staging: Path) -> None:
    claim, _, folder = (status.output_uri or "").removeprefix(_CLAIM_SCHEME).partition("/")
    command = ("tar", "-C", f"{_MOUNT}/{folder}", "-cf", "-", _MODEL)
    with (
        _running(kube, _reader_pod(kube, job, status, claim)) as pod,
        output_of(kube, job["metadata"]["namespace"], pod, command) as output,
    ):
        with tarfile.open(fileobj=output, mode="r|", bufsize=1 << 20) as archive:
            archive.extractall(staging, filter="data")
        shutil.copyfileobj(output, io.BytesIO())  # up to tar's verdict, so a broken copy is never kept


def _reader_pod(kube: Kube, job: Json, status: JobStatus, claim: str) -> Json:
    """Like the trainer's pod where that still exists, so that it runs as the same user and may go to the same nodes."""
    names = names_of(job)
    like: Json = {"securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}}
    like["imagePullSecrets"] = job["spec"].get("imagePullSecrets", [])
    with suppress(ApiError):
        trainer = kube.get(PODS.path(names.namespace, names.pod(WorkerId("trainer", 0, status.attempt))))["spec"]
        like = {key: trainer[key] for key in (*like, "tolerations", "nodeSelector") if key in trainer}
    resources = {"cpu": "100m", "memory": "128Mi"}
    container = {
        "name": WORKER_CONTAINER,
        "image": status.pinned.trainer_image if status.pinned else None,
        "imagePullPolicy": "IfNotPresent",
        "command": ["sleep", str(_POD_SECONDS)],
        "resources": {"requests": resources, "limits": resources | {"cpu": "1"}},
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        "volumeMounts": [{"name": "storage", "mountPath": _MOUNT, "readOnly": True}],
    }
    metadata = {"namespace": names.namespace, "generateName": f"{names.name}-download-"}
    spec = {
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "terminationGracePeriodSeconds": 0,
        "containers": [container],
        "volumes": [{"name": "storage", "persistentVolumeClaim": {"claimName": claim, "readOnly": True}}],
    }
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": metadata | {"ownerReferences": [names.reference]},
        "spec": like | spec,
    }


@contextmanager
def _running(kube: Kube, pod: Json) -> Iterator[str]:
    namespace, deadline = pod["metadata"]["namespace"], time.monotonic() + _START_SECONDS
    name = kube.request("POST", PODS.path(namespace), pod)["metadata"]["name"]
    route = PODS.path(namespace, name)
    try:
        while (status := kube.get(route)["status"])["phase"] != "Running":
            if status["phase"] != "Pending" or time.monotonic() > deadline:
                details = [*status.get("conditions", ()), status]
                details += [each["state"].get("waiting", {}) for each in status.get("containerStatuses", ())]
                why = " ".join(filter(None, (detail.get("message") for detail in details)))
                raise OSError(f"the pod that was to read the claim is {status['phase']}. {why}")
            time.sleep(0.5)
        yield name
    finally:
        with suppress(ApiError):
            kube.request("DELETE", route)
