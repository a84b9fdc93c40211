"""What a pod needs of its node besides the devices."""

from collections.abc import Mapping

from rljob_api.dimensions import Dimensions
from rljob_api.hardware import GIB
from rljob_api.memory import host_bytes, staging_bytes
from rljob_api.plan import Plan
from rljob_api.protocol import WorkerRole
from rljob_api.spec import RLJobSpec
from rljob_api.status import Needs

_BESIDE_THE_MODELS = GIB  # in a pod: rows, samples and reward functions; packages and logs
_SHARED_IN_USE = GIB // 2  # of /dev/shm, which counts as memory, for each GPU


def devices_of(plan: Plan, role: WorkerRole) -> int:
    return plan.generation.devices_each if plan.generation and role == "generation" else plan.devices_per_pod


def cpus_for(devices: int, on_gpu: bool) -> int:
    """A rank keeps one busy with its GPU, and NCCL another."""
    return 2 * devices + 1 if on_gpu else devices


def shared_memory_for(devices: int) -> int:
    return 2 * GIB * devices


def least_needs(devices: int, on_gpu: bool) -> Needs:
    """For a model of unknown size. It is enough for a small one."""
    if on_gpu:
        return Needs(memory=(4 * devices + 3) * GIB, disk=20 * GIB)
    return Needs(memory=(devices + 1) * GIB, disk=2 * GIB)


def estimated_needs(
    spec: RLJobSpec, plan: Plan, sizes: Mapping[str, Dimensions], gpu_bytes: int | None, downloaded_bytes: int
) -> dict[WorkerRole, Needs]:
    on_gpu, host = gpu_bytes is not None, host_bytes(spec, plan, sizes, gpu_bytes)
    staging = staging_bytes(plan, sizes["actor"], on_gpu)
    disk: dict[WorkerRole, int] = {"trainer": staging + downloaded_bytes, "generation": staging}
    return {
        role: Needs(
            memory=_whole_gib(host[role] + on_gpu * devices_of(plan, role) * _SHARED_IN_USE + _BESIDE_THE_MODELS),
            disk=_whole_gib(disk[role] + _BESIDE_THE_MODELS),
        )
        for role in disk
        if role in host
    }


def _whole_gib(size: int) -> int:
    return -(-size // GIB) * GIB
