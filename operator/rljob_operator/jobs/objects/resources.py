"""The CPUs, memory and disk that a pod requests where nothing else has named them."""

import math

from kubernetes.utils.quantity import parse_quantity

from rljob_api.needs import cpus_for, devices_of, least_needs, shared_memory_for
from rljob_api.protocol import WorkerRole
from rljob_api.status import Needs
from rljob_operator.jobs.job import Job
from rljob_operator.kube.kinds import Object

_DISK = "ephemeral-storage"


def derived_needs(job: Job, role: WorkerRole, on_gpu: bool, given: Object, may_request_disk: bool) -> Needs:
    """What `given`, the resources of a container or its pod, already has is left out."""
    least = least_needs(devices_of(job.plan, role), on_gpu)
    known = job.status.needs.get(role, least)
    staging = int(parse_quantity(job.spec.generation.staging_size or 0))
    return Needs(
        memory=None if _has(given, "memory") else max(least.memory or 0, known.memory or 0),
        disk=None if _has(given, _DISK) or not may_request_disk else max(least.disk or 0, known.disk or 0, staging),
    )


def requests_for(needs: Needs, devices: int, on_gpu: bool, given: Object) -> dict[str, str]:
    cpus = {} if _has(given, "cpu") else {"cpu": str(cpus_for(devices, on_gpu))}
    return cpus | {name: _quantity(size) for name, size in (("memory", needs.memory), (_DISK, needs.disk)) if size}


def shared_memory_limit(devices: int) -> str:
    return _quantity(shared_memory_for(devices))


def _has(resources: Object, name: str) -> bool:
    """A limit alone is also the request."""
    return any(name in (resources.get(section) or ()) for section in ("requests", "limits"))


def _quantity(size: int) -> str:
    return f"{math.ceil(size / 2**20)}Mi"
