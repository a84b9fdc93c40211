"""Runs a function on several gloo ranks. They are forked, which spares each of them seconds of imports."""

import multiprocessing
import os
import pickle
import tempfile
import traceback
from multiprocessing.connection import wait

import torch.distributed as dist

from rljob_worker.runtime.ranks import Ranks


def run_ranks(size, function, *args):
    """The results of `function(ranks, *args)`, by rank. The first rank to fail ends them all."""
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        pipes = [context.Pipe(duplex=False) for _ in range(size)]
        processes = [
            context.Process(target=_run_rank, args=(f"{folder}/store", rank, size, pipes[rank][1], function, args))
            for rank in range(size)
        ]
        try:
            for process in processes:
                process.start()
            return _collect([reader for reader, _ in pipes], processes)
        finally:
            for process in processes:
                if process.pid:
                    process.kill()
                    process.join()


def _collect(readers, processes):
    results = {}
    while waiting := [rank for rank in range(len(readers)) if rank not in results]:
        wait([readers[rank] for rank in waiting] + [processes[rank].sentinel for rank in waiting])
        for rank in waiting:
            if readers[rank].poll():
                failure, results[rank] = pickle.loads(readers[rank].recv_bytes())
                assert not failure, f"rank {rank} failed:\n{failure}"
            else:
                assert processes[rank].is_alive(), f"rank {rank} died with exit code {processes[rank].exitcode}"
    return [results[rank] for rank in range(len(readers))]


def _run_rank(store, rank, size, writer, function, args):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    try:
        ranks = Ranks.join(dist.FileStore(store, size), rank, size, rank)
        reply = pickle.dumps((None, function(ranks, *args)))
    except BaseException:
        reply = pickle.dumps((traceback.format_exc(), None))
    writer.send_bytes(reply)
    # Staying until the parent has heard from every rank keeps this rank's sockets open for the others.
    multiprocessing.parent_process().join()
