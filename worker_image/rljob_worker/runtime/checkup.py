"""Before training: does each device compute rightly, is one much slower than the rest, and what joins them?"""

import logging
import os
import re
import statistics
from pathlib import Path

import torch
import torch.distributed as dist

from rljob_api.protocol import Checkup
from rljob_worker.runtime.devices import least_seconds
from rljob_worker.runtime.ranks import TIMEOUT, Ranks
from rljob_worker.runtime.reporting import DeviceFault, Reporter

log = logging.getLogger(__name__)

_MUCH_SLOWER = 2.0
_MOST_NAMED = 16
_TIMINGS = 10
# By the type of the device.
_MATRIX_WIDTH = {"cpu": 256, "cuda": 4096}
_REDUCED_BYTES = {"cpu": 1 << 18, "cuda": 1 << 26}
_SOCKETS = (
    "NCCL joins the pods by plain sockets, which is slow. For RDMA, choose the chart's profile for this cluster. "
    "The pod needs the adapters, their libraries and no limit on locked memory."
)


def check_device(accelerator: str, number: int) -> None:
    """Products of small whole numbers are exact on any device."""
    matrix = (torch.arange(64 * 64).view(64, 64) % 7).float()
    try:
        placed = matrix.to(torch.device(accelerator, number) if accelerator == "cuda" else "cpu")
        found = (placed @ placed).cpu()
    except RuntimeError as error:
        raise DeviceFault(f"its device {number} does not work: {str(error).strip().partition(chr(10))[0]}") from error
    if not torch.equal(found.long(), matrix.long() @ matrix.long()):
        raise DeviceFault(f"its device {number} multiplies wrongly.")


def have_nccl_tell(scratch: Path, rank: int) -> Path | None:
    """Only its log says which network it chose. Call it before NCCL starts. A user's own settings stand."""
    if "NCCL_DEBUG" in os.environ:
        return None
    file = scratch / f"nccl-{rank}.log"
    os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT", NCCL_DEBUG_FILE=str(file))
    return file


def check_ranks(ranks: Ranks, ranks_per_pod: int, nccl_log: Path | None, reporter: Reporter) -> None:
    """A collective."""
    reporter.progress("checking the devices and the network")
    kind = ranks.device.type
    matrix = torch.ones(2 * [_MATRIX_WIDTH[kind]], device=ranks.device)
    slow = slow_pods(ranks.all_gather(least_seconds(lambda: (matrix @ matrix)[0, 0].item(), _TIMINGS)), ranks_per_pod)
    rate, library = _all_reduce_rate(ranks), "NCCL" if kind == "cuda" else "Gloo"
    network = nccl_network(nccl_log.read_text(errors="replace")) if nccl_log and nccl_log.exists() else None
    several_pods = ranks.size > ranks_per_pod
    transport = f"{library} over {network}" if network and several_pods else library
    if ranks.is_first:
        checkup = Checkup(network=f"{transport}, {rate / 1e9:.3g} GB/s in an all-reduce", slow_trainers=slow)
        log.info("%s", checkup.network)
        reporter.send("checkup", checkup=checkup.model_dump())
        if network == "Socket" and several_pods:
            reporter.warn(_SOCKETS)


def slow_pods(seconds: list[float], ranks_per_pod: int) -> dict[int, float]:
    """How many times longer than is usual each one's slowest rank took."""
    usual = statistics.median_low(seconds)
    by_pod = (max(seconds[start : start + ranks_per_pod]) / usual for start in range(0, len(seconds), ranks_per_pod))
    return dict([(pod, round(times, 1)) for pod, times in enumerate(by_pod) if times >= _MUCH_SLOWER][:_MOST_NAMED])


def nccl_network(log_text: str) -> str | None:
    return match[1].strip() if (match := re.search(r"NCCL INFO Using network (.+)", log_text)) else None


def _all_reduce_rate(ranks: Ranks) -> float:
    """Bytes a second through each rank's link. The group is its own, so that NCCL's buffers are freed again."""
    group, size = dist.new_group(timeout=TIMEOUT), _REDUCED_BYTES[ranks.device.type]
    values = torch.zeros(size // 4, device=ranks.device)

    def reduce() -> None:
        dist.all_reduce(values, group=group)
        values[0].item()

    seconds = least_seconds(reduce, _TIMINGS)
    dist.destroy_process_group(group)
    return 2 * size * (ranks.size - 1) / ranks.size / seconds
