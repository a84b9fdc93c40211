"""A sweep in a cluster. This process submits each job when its turn comes."""

import shlex
import time
from collections.abc import Sequence
from pathlib import Path

from rljob.client import Client, Job
from rljob.client.packing import pack
from rljob.sweeps.grid import Sweep
from rljob.sweeps.schedule import Schedule
from rljob.sweeps.table import Row, finish, link_to, listing
from rljob_api.errors import ManifestError
from rljob_api.spec import RLJob
from rljob_api.status import JobStatus
from rljob_operator.kube.errors import ApiError

_OUTAGE_SECONDS = 600


def sweep_in_cluster(
    sweep: Sweep,
    client: Client,
    flags: Sequence[str],
    parallel: int,
    include: Sequence[Path],
    metric: str | None,
    dry_run: bool,
) -> None:
    """`flags` lead `rljob dashboard` to the same cluster."""
    cluster = _Cluster(sweep, client, include)
    if dry_run:
        print(listing(sweep.jobs))
        return
    client.apply_others(sweep.manifest)
    print(
        f"Submitting {len(sweep.jobs)} jobs of {sweep.name}, {parallel} at a time, to {cluster.namespace}", flush=True
    )
    schedule = Schedule(sweep, cluster, parallel)
    try:
        schedule.run(lambda: 0)
    except KeyboardInterrupt:
        print("\nThe jobs that were submitted go on. The same command submits the rest.", flush=True)
        raise
    manifests = {name: job.manifest for name, job in cluster.jobs.items()}
    rows = [
        Row.of(job, manifests.get(job.name), client.source, schedule.errors.get(job.name)) for job in sweep.compared
    ]
    finish(rows, metric, link_to(shlex.join(flags), [*sweep.query, ("namespace", cluster.namespace)]))


class _Cluster:
    pause_seconds = 2.0

    def __init__(self, sweep: Sweep, client: Client, include: Sequence[Path]) -> None:
        """The server is asked first whether it would take every job."""
        if any(job.spec.suspend for job in sweep.jobs):
            raise ManifestError("spec.suspend: is true, so nothing would run. Add --set suspend=false.")
        self._client, self._heard_at = client, time.monotonic()
        self._packed = {job.name: pack(sweep.manifest, job, include) for job in sweep.jobs}
        self.namespace = [client.check(packed) for packed in self._packed.values()][-1].namespace
        self.jobs: dict[str, Job] = {}

    def has_room(self, job: RLJob) -> bool:
        return True

    def start(self, job: RLJob) -> None:
        """`poll` submits it, and so tries again through an outage."""

    def poll(self, job: RLJob) -> tuple[JobStatus, bool]:
        try:
            if job.name in self.jobs:
                self.jobs[job.name].refresh()
            else:
                self.jobs[job.name] = self._client.start(self._packed[job.name])
            self._heard_at = time.monotonic()
        except ApiError as error:
            if (error.status < 500 and error.status != 429) or time.monotonic() > self._heard_at + _OUTAGE_SECONDS:
                raise
        found = self.jobs.get(job.name)
        return (found.status, found.is_over) if found else (JobStatus(), False)

    def interrupt(self, job: RLJob) -> bool:
        return False
