"""Copies a job's bundle into its storage: a bucket, or through a short-lived pod, a claim."""

import json
import logging
import time

from rljob.client.archive import Archive
from rljob.client.claim_pod import START_SECONDS, running
from rljob.client.job import Job
from rljob_api.bundle import bundle_path
from rljob_api.errors import UserError
from rljob_operator.jobs.history import Json, names_of
from rljob_operator.jobs.objects.upload import CLAIM_MOUNT, POD_KEY, upload_name
from rljob_operator.kube.client import Kube
from rljob_operator.kube.errors import ApiError
from rljob_operator.kube.exec import output_of
from rljob_operator.kube.kinds import CONFIG_MAPS

log = logging.getLogger(__name__)

_IS_THERE = 'if [ -f "$1" ]; then echo yes; fi'
# It reads a known length, since API servers before 1.30 cannot close standard input. The file appears whole or never.
RECEIVE = """
set -e
partial="$1.$(uname -n).partial"
trap 'rm -f "$partial"' EXIT
mkdir -p "${1%/*}"
head -c "$2" > "$partial"
echo "$3  $partial" | sha256sum --check --quiet >&2
sync "$partial"
mv "$partial" "$1"
"""


def upload_to_bucket(uri: str, archive: Archive) -> None:
    try:
        from rljob_worker.output.store import Store
    except ImportError:
        raise UserError(f'Writing to {uri} needs fsspec and its driver. For S3: pip install ".[s3]"') from None
    name = bundle_path(archive.digest)
    try:
        if not (store := Store(uri)).is_file(name):
            _announce(archive, uri)
            with store.writing(name) as file:
                for chunk in archive.chunks():
                    file.write(chunk)
    except UserError:
        raise
    except Exception as error:  # each storage driver has errors of its own
        fix = "This machine needs its own credentials for that storage."
        raise UserError(f"spec.storage.uri: local files could not be copied to {uri}: {error}. {fix}") from None


def upload_to_claim(kube: Kube, job: Job, archive: Archive) -> None:
    path = f"{CLAIM_MOUNT}/{bundle_path(archive.digest)}"
    try:
        with running(kube, _offered_pod(kube, job)) as pod:
            with output_of(kube, job.namespace, pod, ["sh", "-c", _IS_THERE, "sh", path]) as output:
                if output.read():
                    return
            _announce(archive, f"the claim of {job.name}")
            command = ["sh", "-c", RECEIVE, "sh", path, str(archive.size), archive.digest]
            with output_of(kube, job.namespace, pod, command, archive.chunks()) as output:
                output.read()
    except OSError as error:
        fix = "The job waits for them: run the same command again."
        raise UserError(f"Local files could not be copied to the claim of {job.name}: {error}\n{fix}") from None


def _offered_pod(kube: Kube, job: Job) -> Json:
    """The operator describes it once the claim is there."""
    route = CONFIG_MAPS.path(job.namespace, upload_name(names_of(job.manifest)))
    deadline, told = time.monotonic() + START_SECONDS, ""
    while True:
        try:
            return dict(json.loads(kube.get(route)["data"][POD_KEY]))
        except ApiError as error:
            if error.status != 404:
                raise
        job.refresh()
        message = job.result().message
        if time.monotonic() > deadline:
            raise OSError(job.summary["message"])
        if message != told and job.status.reason != "WaitingForUpload":
            log.info("%s: %s", job.name, told := message)
        time.sleep(1)


def _announce(archive: Archive, place: str) -> None:
    log.info("Copying %d local files (%.1f MiB) to %s.", len(archive.members), archive.size / (1 << 20), place)
