"""Copies a finished job's model to this machine, from object storage or, through a short-lived pod, from a claim."""

import io
import shutil
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path

from rljob.client.claim_pod import running
from rljob_api.errors import UserError
from rljob_api.lifecycle import WorkerId
from rljob_api.status import JobStatus, Phase
from rljob_operator.jobs.history import Json, names_of
from rljob_operator.jobs.objects.upload import CLAIM_MOUNT, claim_pod
from rljob_operator.kube.client import Kube
from rljob_operator.kube.errors import ApiError
from rljob_operator.kube.exec import output_of
from rljob_operator.kube.kinds import PODS

_MODEL = "model"
_CLAIM_SCHEME = "pvc://"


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
    command = ("tar", "-C", f"{CLAIM_MOUNT}/{folder}", "-cf", "-", _MODEL)
    with (
        running(kube, _reader_pod(kube, job, status, claim)) as pod,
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
        like = kube.get(PODS.path(names.namespace, names.pod(WorkerId("trainer", 0, status.attempt))))["spec"]
    image = status.pinned.trainer_image if status.pinned else None
    return claim_pod(names, {"generateName": f"{names.name}-download-"}, like, image, claim, read_only=True)
