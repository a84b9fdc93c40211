"""How a job's ranks find each other."""

import logging
import socket
import time
from pathlib import Path

import torch.distributed as dist

from rljob_api.protocol import Assignment
from rljob_worker.runtime.ranks import TIMEOUT

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.25


def meet(assignment: Assignment, rank: int, size: int, pods: int) -> dist.Store:
    """Waits for as long as it takes: trainer 0 may still be queued or pulling its image."""
    if pods == 1:
        store: dist.Store = dist.FileStore(str(Path(assignment.scratch, f"rendezvous-{assignment.attempt}")), size)
        store.set_timeout(TIMEOUT)
        return store
    host, _, port = assignment.rendezvous.rpartition(":")
    store = _serve(assignment.host, int(port)) if rank == 0 else _connect(host.strip("[]"), int(port))
    return dist.PrefixStore(f"{assignment.job_uid}/{assignment.attempt}", store)


def _serve(host: str, port: int) -> dist.Store:
    # Left to itself, torch listens on every interface.
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family, dualstack_ipv6=host == "::", backlog=4096)
    own = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return dist.TCPStore(
        own, port, is_master=True, timeout=TIMEOUT, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def _connect(host: str, port: int) -> dist.Store:
    last_error = ""
    while True:
        try:
            with socket.create_connection((host, port), timeout=10) as probe:
                address = probe.getpeername()[0]
            return dist.TCPStore(address, port, timeout=TIMEOUT)
        except (OSError, dist.DistNetworkError) as error:
            if str(error) != last_error:
                log.info("waiting for trainer 0 at %s:%d (%s)", host, port, last_error := str(error))
            time.sleep(_RETRY_SECONDS)
