"""Tells of a change in a job's status: as an event, in the log and in the metrics."""

import logging
import time
from collections.abc import Iterator

from rljob_api.lifecycle import Cause
from rljob_api.status import JobStatus, Phase, format_time
from rljob_operator.controller import metrics
from rljob_operator.jobs.job import Job
from rljob_operator.kube.async_client import AsyncKube
from rljob_operator.kube.errors import ApiError

log = logging.getLogger(__name__)

_MAX_MESSAGE_LENGTH = 1024
# Every job passes through these, which tell nothing that its pods do not.
_UNREMARKABLE = ("Scheduling", "ContainerCreating", "Stopping", "Starting", "Ready", *Phase)
_NORMAL = (
    "Loading",
    "AllocationChosen",
    "Resized",
    "Edited",
    "Extended",
    "Training",
    "Completed",
    "Suspending",
    "Suspended",
    "Queued",
    "WaitingForJob",
    "ScaledToZero",
)


async def announce(api: AsyncKube, job: Job, new: JobStatus) -> None:
    _count_restarts(job, new)
    for cause in dict.fromkeys(_news(job.status, new)):
        await record(api, job, cause)
    if new.autoscale and (decided := new.autoscale.news_since(job.status.autoscale)):
        await record(api, job, Cause(*decided), normal=True)


async def record(api: AsyncKube, job: Job, cause: Cause, normal: bool = False) -> None:
    normal |= cause.reason in _NORMAL
    level = logging.INFO if normal else logging.WARNING
    log.log(level, "%s: %s: %s", job.key, *cause, extra={"rljob": str(job.key), "reason": cause.reason})
    event = {
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"namespace": job.names.namespace, "generateName": f"{job.names.name}-"},
        "involvedObject": {**job.names.reference, "namespace": job.names.namespace},
        "type": "Normal" if normal else "Warning",
        "reason": cause.reason,
        "message": cause.message[:_MAX_MESSAGE_LENGTH],
        "source": {"component": "rljob-operator"},
        "count": 1,
        **dict.fromkeys(("firstTimestamp", "lastTimestamp"), format_time(time.time())),
    }
    try:
        await api.create(event)
    except ApiError as error:
        log.warning("%s: the event was not recorded: %s", job.key, error)


def _news(old: JobStatus, new: JobStatus) -> Iterator[Cause]:
    changed = (old.phase, old.reason, old.restarts) != (new.phase, new.reason, new.restarts)
    if changed and (new.reason == "Suspended" or new.reason not in _UNREMARKABLE):
        yield Cause(new.reason, new.message)
    failures = [
        Cause(after.last_failure.reason, after.last_failure.message)
        for before, after in zip(old.servers, new.servers, strict=False)
        if after.last_failure and after.last_failure != before.last_failure
    ]
    yield from failures
    servers, earlier = new.condition("ServersReady"), old.condition("ServersReady")
    told = (*_UNREMARKABLE, new.reason, earlier and earlier.reason, *(failure.reason for failure in failures))
    if servers and servers.reason not in told:
        yield Cause(servers.reason, servers.message)
    for node in (node for node in new.avoided_nodes if node not in old.avoided_nodes):
        yield Cause("NodeAvoided", f"The job now avoids the node {node.name}: {node.why}")
    yield from (Cause("Warning", warning) for warning in new.warnings if warning not in old.warnings)


def _count_restarts(job: Job, new: JobStatus) -> None:
    if new.restarts > job.status.restarts:
        metrics.count_restart(job.key, "trainer", new.reason)
    for before, after in zip(job.status.servers, new.servers, strict=False):
        if after.attempt > before.attempt:
            failure = after.last_failure if after.last_failure != before.last_failure else None
            metrics.count_restart(job.key, "generation", failure.reason if failure else "Preempted")
