"""The operator's Prometheus metrics."""

from collections import Counter as Tally
from collections.abc import Iterable

from prometheus_client import Counter, Gauge, Histogram

from rljob_api.status import Phase
from rljob_operator.jobs.job import Job
from rljob_operator.jobs.names import Key

JOBS = Gauge("rljob_jobs", "RLJobs by phase. Only the leader reports them.", ["namespace", "phase"])
LEADER = Gauge("rljob_leader", "1 if this replica holds the Lease.")
QUEUE_DEPTH = Gauge("rljob_queue_depth", "Jobs that wait to be reconciled.")
RECONCILE_SECONDS = Histogram("rljob_reconcile_seconds", "The time that one reconcile of one job takes.")
RECONCILE_ERRORS = Counter("rljob_reconcile_errors", "Reconciles that failed and will be tried again.")
RESTARTS = Counter("rljob_restarts", "Restarts of trainers and servers.", ["namespace", "rljob", "role", "cause"])


def count_restart(key: Key, role: str, cause: str) -> None:
    RESTARTS.labels(*key, role, cause).inc()


def forget(key: Key) -> None:
    RESTARTS.remove_by_labels({"namespace": key.namespace, "rljob": key.name})


def count_jobs(jobs: Iterable[Job]) -> None:
    tally = Tally((job.names.namespace, job.status.phase) for job in jobs)
    JOBS.clear()
    for namespace in {namespace for namespace, _ in tally}:
        for phase in Phase:
            JOBS.labels(namespace, phase).set(tally[namespace, phase])
