"""One job in a cluster."""

import math
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rljob.client.download import download
from rljob_api.errors import UserError
from rljob_api.protocol import WorkerRole
from rljob_api.status import JobStatus, Phase
from rljob_operator.jobs.cluster import ClusterSource
from rljob_operator.jobs.history import Json
from rljob_operator.jobs.summary import summarize
from rljob_operator.kube.client import Kube
from rljob_operator.kube.errors import ApiError
from rljob_operator.kube.kinds import JOBS

_WATCH_SECONDS = 30
_RETRY_SECONDS = 2
_OUTAGE_SECONDS = 600


class JobFailed(UserError):
    """The job that was waited for has failed. `reason` is that of its status."""


class Job:
    """`manifest`, `status` and `summary` are as last seen. `refresh`, `watch` and `wait` bring them up to date."""

    def __init__(self, kube: Kube, manifest: Json, glance: Mapping[str, Any] | None = None) -> None:
        self._kube, self._source, self._glance = kube, ClusterSource(kube), glance or {}
        self.manifest = manifest
        self.name: str = manifest["metadata"]["name"]
        self.namespace: str = manifest["metadata"]["namespace"]

    def __repr__(self) -> str:
        return f"<Job {self.namespace}/{self.name} {self.status.phase}>"

    @property
    def status(self) -> JobStatus:
        return JobStatus.model_validate(self.manifest.get("status") or {})

    @property
    def is_over(self) -> bool:
        """It has finished, and no edit that could extend it is still waiting for the operator."""
        status, generation = self.status, self.manifest["metadata"].get("generation", 0)
        return status.finished and (status.observed_generation or generation) >= generation

    @property
    def summary(self) -> Json:
        """The job's line in `rljob list`."""
        return summarize(self.manifest, self._glance)

    def refresh(self) -> JobStatus:
        try:
            found = self._source.job(self.namespace, self.name)
        except ApiError as error:
            raise self._deleted() if error.status == 404 else error from None
        if found["metadata"]["uid"] != self.manifest["metadata"]["uid"]:
            raise self._deleted()
        self.manifest = found
        return self.status

    def watch(self, timeout: float | None = None) -> Iterator[JobStatus]:
        """The status now and at each change, until the job has finished. It rides out a restart of the API server."""
        deadline, last = time.monotonic() + (math.inf if timeout is None else timeout), None
        heard_at = time.monotonic()
        while True:
            try:
                for status in self._statuses(min(deadline - time.monotonic(), _WATCH_SECONDS)):
                    heard_at = time.monotonic()
                    if status != last:
                        yield (last := status)
                    if self.is_over:
                        return
            except ApiError as error:
                if (error.status < 500 and error.status != 429) or time.monotonic() > heard_at + _OUTAGE_SECONDS:
                    raise
                time.sleep(_RETRY_SECONDS)
            if time.monotonic() >= deadline:
                raise TimeoutError(f"{self.name} is still {self.status.phase} after {timeout:g} s.")

    def wait(self, timeout: float | None = None) -> JobStatus:
        """Returns when the job has succeeded. Raises JobFailed, or TimeoutError after `timeout` seconds."""
        for _ in self.watch(timeout):
            pass
        return self.result()

    def result(self) -> JobStatus:
        """The status as last seen, or JobFailed."""
        status = self.status
        if status.phase is Phase.FAILED:
            raise JobFailed(f"{self.name} failed. {status.reason}: {status.message}", status.reason)
        return status

    def curves(self) -> dict[str, list[tuple[int, float]]]:
        """Each metric's (step, value) points, as the dashboard draws them: a long run's are means of several steps."""
        progress = self.refresh().progress
        curves = self._source.history(self.manifest)["curves"]
        found = {
            name: [point for point in zip(curves["steps"], series["mean"], strict=True) if point[1] is not None]
            for name, series in curves["series"].items()
        }
        # The status is written more often than the history.
        if progress.step > max(curves["steps"], default=-1):
            for name, value in progress.metrics.items():
                found.setdefault(name, []).append((progress.step, value))
        return found

    def logs(
        self,
        role: WorkerRole = "trainer",
        index: int = 0,
        previous: bool = False,
        tail: int | None = None,
        follow: bool = False,
    ) -> Iterator[str]:
        """One pod's lines. `previous` takes the pod before the newest, which is kept if it failed."""
        pods = [each for each in self._source.workers(self.manifest) if (each["role"], each["number"]) == (role, index)]
        if len(pods) <= previous:
            which = f"{'earlier ' if previous else ''}{role} pod {index}"
            raise UserError(f"{self.name} has no {which}. It is {self.status.phase}: {self.status.message}")
        with self._source.open_log(self.manifest, pods[previous]["name"], tail, follow) as log:
            for line in log:
                yield line.decode(errors="replace").removesuffix("\n")

    def suspend(self) -> None:
        self._source.suspend(self.manifest, True)

    def resume(self) -> None:
        self._source.suspend(self.manifest, False)

    def scale(self, replicas: int) -> None:
        """Sets the number of generation servers."""
        self._source.scale(self.manifest, replicas)

    def download(self, folder: str | os.PathLike[str]) -> Path:
        """Copies a finished job's model into a new folder, which `from_pretrained` loads."""
        self.refresh()
        return download(self._kube, self.manifest, Path(folder))

    def delete(self) -> None:
        """Deletes the job and its pods. Its output stays."""
        only_this = {"preconditions": {"uid": self.manifest["metadata"]["uid"]}}
        self._kube.request("DELETE", JOBS.path(self.namespace, self.name), only_this)

    def _statuses(self, seconds: float) -> Iterator[JobStatus]:
        yield self.refresh()
        if seconds <= 0:
            return
        which = {"fieldSelector": f"metadata.name={self.name}"}
        which["resourceVersion"] = self.manifest["metadata"]["resourceVersion"]
        try:
            for event in self._kube.watch(JOBS.path(self.namespace), math.ceil(seconds), **which):
                if event["type"] != "MODIFIED":
                    return
                self.manifest = event["object"]
                yield self.status
        except ApiError as error:
            if error.status != 410:
                raise
            # The version is too old to go on from: the job has not changed for a long time.
            time.sleep(min(seconds, _RETRY_SECONDS))

    def _deleted(self) -> UserError:
        return UserError(f"{self.name} was deleted from {self.namespace}.")
