"""Submits jobs to a cluster, and finds them again."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from rljob.client.archive import Archive
from rljob.client.job import Job
from rljob.client.packing import Packed, pack
from rljob.client.upload import upload_to_bucket, upload_to_claim
from rljob_api.bundle import UPLOADING_LABEL
from rljob_api.errors import ManifestError, UserError
from rljob_api.manifest import Manifest, load_manifest
from rljob_api.overrides import apply_overrides
from rljob_api.spec.job import RLJob
from rljob_api.status import Phase
from rljob_api.steering import changed_fields, extends, steered_values, what_extends
from rljob_api.validation import parse_job, parse_spec
from rljob_operator.jobs.cluster import ClusterSource
from rljob_operator.jobs.history import Json, names_of
from rljob_operator.jobs.source import Source
from rljob_operator.kube.client import Kube
from rljob_operator.kube.errors import ApiError
from rljob_operator.kube.kinds import JOBS, Kind, version_path

Submittable = RLJob | Mapping[str, Any] | str | os.PathLike[str]


def read_manifest(job: Submittable, name: str | None = None, overrides: Sequence[str] = ()) -> Manifest:
    """A job that is not from a file has the current folder for its relative paths."""
    # In quotes, so that a name such as `no` or `1e3` is judged as the text that it is.
    overrides = [*overrides, *([f"metadata.name={name!r}"] if name is not None else [])]
    if isinstance(job, RLJob | Mapping):
        document = job.as_written() if isinstance(job, RLJob) else dict(job)
        return Manifest((parse_job(apply_overrides([document], overrides)[0]),), (), Path.cwd())
    manifest = load_manifest(Path(job), overrides)
    if name is not None and len(manifest.jobs) > 1:
        raise ManifestError(f"{job}: holds several RLJobs, which cannot all be named {name}. Name them in the file.")
    return manifest


def _refuse_idle_edit(job: Job) -> None:
    """The server would take it and nothing would train, so the old results would pass for those of the new values."""
    status = job.status
    if status.phase is not Phase.SUCCEEDED or status.steering is None:
        return
    spec, old, step = parse_spec(job.manifest["spec"]), status.steering.values, status.progress.step
    new = steered_values(spec, with_defaults=False)
    if (fields := changed_fields(old, new)) and not (spec.algorithm.trains and extends(old, new, step)):
        train_on = f"To train on with them, also raise {what_extends(new, step)}. " * spec.algorithm.trains
        fix = f"{train_on}To start over, submit it with another --name."
        raise ApiError(409, f"{job.name} has finished, with other values of {', '.join(fields)}. {fix}")


class Client:
    """Uses the kubeconfig as kubectl does. What is left out comes from its current context."""

    def __init__(self, namespace: str | None = None, context: str | None = None, kubeconfig: str | None = None) -> None:
        self._kube, self._chosen = Kube.from_kubeconfig(context, kubeconfig), namespace
        self.namespace = namespace or self._kube.namespace
        self.source: Source = ClusterSource(self._kube)

    def get(self, name: str) -> Job:
        try:
            return Job(self._kube, self.source.job(self.namespace, name))
        except ApiError as error:
            if error.status == 404:
                raise ApiError(404, f"There is no job `{name}` in {self.namespace}. See `rljob list -A`.") from None
            raise

    def jobs(self, selector: str | None = None, all_namespaces: bool = False) -> list[Job]:
        """`selector` is a label selector, as for kubectl."""
        listed = ClusterSource(self._kube).listed(None if all_namespaces else self.namespace, selector)
        return [Job(self._kube, job, glance) for job, glance in listed]

    def submit(
        self,
        job: Submittable,
        name: str | None = None,
        overrides: Sequence[str] = (),
        include: Sequence[str | os.PathLike[str]] = (),
    ) -> Job:
        """Applies one job, with the local files that it names and those in `include`. `overrides` are as for --set."""
        manifest = read_manifest(job, name, overrides)
        manifest.only_job()
        return self.apply(manifest, include=list(map(Path, include)))[0]

    def apply(self, manifest: Manifest, dry_run: bool = False, include: Sequence[Path] = ()) -> list[Job]:
        """Applies all that a manifest holds. The server is asked first whether it would take every job."""
        packed = [pack(manifest, job, include) for job in manifest.jobs]
        checked = list(map(self.check, packed))
        if dry_run:
            return checked
        self.apply_others(manifest)
        return list(map(self.start, packed))

    def check(self, packed: Packed) -> Job:
        """The job as the server would store it. Nothing is stored."""
        job = Job(self._kube, self._apply_job(packed.job, dry_run=True))
        _refuse_idle_edit(job)
        return job

    def apply_others(self, manifest: Manifest) -> None:
        for other in manifest.others:
            self._apply(other)

    def start(self, packed: Packed) -> Job:
        job, files, archive = packed
        if archive and (uri := job["spec"].get("storage", {}).get("uri")):
            upload_to_bucket(uri, archive)
        elif archive and not self._has_its_bundle(job):
            return self._start_after_upload(job, archive)
        if files:
            self._apply(files)
        stored = self._apply_job(job)
        if files:
            # Jobs with the same files share the ConfigMap. Each adds itself as an owner, and it goes with the last.
            names = names_of(stored)
            metadata = files["metadata"] | {"ownerReferences": [names.reference]}
            with suppress(ApiError):  # some clusters keep that to those who may delete it; then it merely stays
                self._apply(files | {"metadata": metadata}, manager=f"rljob-{names.uid}")
        return Job(self._kube, stored)

    def _has_its_bundle(self, job: Json) -> bool:
        """A job's bundle cannot be changed, so one that exists and is not waiting has this one."""
        try:
            name = job["metadata"].get("name")
            stored = name and self._kube.get(JOBS.path(self._namespace_of(job), name))
        except ApiError as error:
            if error.status != 404:
                raise
            return False
        return bool(stored) and UPLOADING_LABEL not in stored["metadata"].get("labels", {})

    def _start_after_upload(self, job: Json, archive: Archive) -> Job:
        """The job comes first, since the operator makes its claim. A label holds it back meanwhile."""
        if job["spec"].get("suspend"):
            fix = "Submit it with --set suspend=false, and then run `rljob suspend`."
            raise ManifestError(f"spec.suspend: a suspended job gets no claim for its local files. {fix}")
        labels = job["metadata"].get("labels", {}) | {UPLOADING_LABEL: "true"}
        waiting = Job(self._kube, self._apply_job(job | {"metadata": job["metadata"] | {"labels": labels}}))
        upload_to_claim(self._kube, waiting, archive)
        release = {"metadata": {"uid": waiting.manifest["metadata"]["uid"], "labels": {UPLOADING_LABEL: None}}}
        return Job(self._kube, self._kube.request("PATCH", JOBS.path(waiting.namespace, waiting.name), release))

    def _apply_job(self, job: Json, dry_run: bool = False) -> Json:
        query: Json = {"dryRun": "All" if dry_run else None, "fieldValidation": "Strict"}
        try:
            if "name" in job["metadata"]:
                return self._apply(job, **query)
            return dict(self._kube.request("POST", JOBS.path(self._namespace_of(job)), job, **query))
        except ApiError as error:
            if error.status == 422 and ": cannot be changed" in str(error):
                name = job["metadata"]["name"]
                fix = f"Submit it with another --name, or first run `kubectl delete rljob {name}`."
                before, refusal, advice = str(error).partition(": cannot be changed")
                why = f"{before.rpartition(' ')[2]}{refusal}{advice}"
                message = f"A job named {name} exists, with other settings or files. {fix}\n{why}"
                raise ApiError(409, message) from None
            raise

    def _apply(self, body: Json, manager: str = "rljob", **query: Any) -> Json:
        api_version, kind = str(body.get("apiVersion")), body["kind"]
        served = self._kube.get(version_path(api_version))["resources"]
        resource = next((each for each in served if each["kind"] == kind and "/" not in each["name"]), None)
        if resource is None:
            raise UserError(f"This cluster has no {kind} in {api_version}. Check its apiVersion and kind.")
        namespace = self._namespace_of(body) if resource["namespaced"] else None
        route = Kind(api_version, resource["name"]).path(namespace, body["metadata"]["name"])
        return dict(self._kube.request("PATCH", route, body, fieldManager=manager, force=True, **query))

    def _namespace_of(self, body: Json) -> str:
        written = body["metadata"].get("namespace")
        if written and self._chosen and written != self._chosen:
            raise ManifestError(
                f"metadata.namespace: is {written}, but {self._chosen} was asked for. Keep one of them."
            )
        return str(written or self.namespace)
