"""The process between the supervisor and the ranks. It imports the libraries once, and forks each rank from that.

It leads a process group that holds the ranks and whatever they start, so that one signal ends them all.
"""

import faulthandler
import gc
import importlib
import logging
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO, NoReturn

from rljob_api.needs import devices_of
from rljob_api.plan import Plan
from rljob_api.protocol import Assignment, Ending, Outcome
from rljob_api.spec import RLJobSpec
from rljob_worker.runtime import machine
from rljob_worker.runtime.logs import Redactor, set_up_logging
from rljob_worker.runtime.reporting import Reporter, StopFlag
from rljob_worker.supervisor.bundle import enter_bundle
from rljob_worker.supervisor.outcomes import PEER_LOST, outcome, outcome_of_error, outcome_of_exit
from rljob_worker.supervisor.packages import install_packages

log = logging.getLogger(__name__)

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
DUMP_STACKS = signal.SIGUSR1
# A rank that lost a peer keeps quiet for this long, so that the peer's own cause comes first on every pod.
_PEER_LOST_DELAY_SECONDS = 3.0


@dataclass(frozen=True)
class Launcher:
    assignment: Assignment
    spec: RLJobSpec
    plan: Plan
    stop: StopFlag
    redact: Redactor

    @property
    def trains(self) -> bool:
        return self.assignment.role == "trainer"

    @property
    def names(self) -> list[str]:
        """One for each process that it forks."""
        if self.trains:
            return [f"rank {rank}" for rank in self.plan.ranks_of_pod(self.assignment.index)]
        return [f"generation server {self.assignment.index}"]

    def run(self, parent: int, pipe: BinaryIO, rank_pipes: Sequence[BinaryIO]) -> NoReturn:
        os.setpgid(0, 0)
        signal.signal(signal.SIGHUP, lambda *_: os.killpg(0, signal.SIGKILL))
        machine.die_with_parent(parent, signal.SIGHUP)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        reporter, kills_before = Reporter(pipe), machine.out_of_memory_kills()
        try:
            self._prepare(reporter)
            running = self._fork_ranks(rank_pipes)
            while running:
                pid, status = os.wait()
                if (index := running.pop(pid, None)) is not None:
                    code, starved = os.waitstatus_to_exitcode(status), machine.out_of_memory_kills() > kills_before
                    result = outcome_of_exit(code, self.names[index], starved)
                    # Down the rank's own pipe, so that it arrives after anything that the rank had to say.
                    rank_pipes[index].write(b"\n")
                    Reporter(rank_pipes[index]).send("ended", outcome=result.model_dump())
        except BaseException as error:
            reporter.send("ended", outcome=_explain(error, "the worker").model_dump())
        os.killpg(0, signal.SIGKILL)
        os._exit(1)

    def _prepare(self, reporter: Reporter) -> None:
        self._set_environment()
        if self.spec.bundle and self.trains:
            enter_bundle(self.spec.bundle, self.assignment, reporter)
        if self.spec.packages and self.trains:
            reporter.progress("installing packages")
            install_packages(self.spec.packages, Path(self.assignment.scratch, "packages"))
        reporter.progress("importing libraries")
        # Some libraries start the CUDA driver when they are imported, and a started driver does not survive a fork.
        if self.assignment.accelerator == "cpu":
            machine.keep_freed_memory()
            machine.keep_few_kernels()
            if self.trains:
                importlib.import_module("rljob_worker.training.session")

    def _set_environment(self) -> None:
        assignment, devices = self.assignment, devices_of(self.plan, self.assignment.role)
        if assignment.threads:
            os.environ["OMP_NUM_THREADS"] = str(assignment.threads)
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, machine.usable_cpus() // devices)))
        for name in ("HF_HUB_DISABLE_PROGRESS_BARS", "HF_DATASETS_DISABLE_PROGRESS_BARS", "PYTHONDONTWRITEBYTECODE"):
            os.environ.setdefault(name, "1")
        if assignment.host == "127.0.0.1":
            for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
                os.environ[name] = "lo" if sys.platform == "linux" else "lo0"

    def _fork_ranks(self, pipes: Sequence[BinaryIO]) -> dict[int | None, int]:
        sys.dont_write_bytecode = True  # what is imported from here on may lie in the user's folder
        gc.freeze()  # a collection in a rank would copy every page of what is imported
        running = {}
        for index, pipe in enumerate(pipes):
            reporter = Reporter(pipe, self.stop, logs_steps=index == 0)
            work = partial(self._train, index, reporter) if self.trains else partial(self._generate, reporter)
            arguments = (os.getpid(), index, reporter, work)
            process = multiprocessing.get_context("fork").Process(target=self._be_rank, args=arguments)
            process.start()
            running[process.pid] = index
        return running

    def _be_rank(self, parent: int, index: int, reporter: Reporter, work: Callable[[], Outcome]) -> None:
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        machine.die_with_parent(parent)
        faulthandler.enable(2)
        faulthandler.register(DUMP_STACKS, 2)
        set_up_logging(self.assignment.job_name, self.names[index], self.redact, quiet=index > 0)
        try:
            result = work()
        except BaseException as error:
            result = _explain(error, self.names[index])
        sys.stdout.flush()
        reporter.send("ended", outcome=result.model_dump())

    def _train(self, local_rank: int, reporter: Reporter) -> Outcome:
        assignment, size = self.assignment, self.plan.trainer_devices
        rank = self.plan.ranks_of_pod(assignment.index)[local_rank]
        place = {"RANK": rank, "WORLD_SIZE": size, "LOCAL_RANK": local_rank, "LOCAL_WORLD_SIZE": len(self.names)}
        os.environ.update({name: str(value) for name, value in place.items()})

        import torch

        from rljob_worker.runtime.checkup import check_device, check_ranks, have_nccl_tell
        from rljob_worker.runtime.ranks import Ranks
        from rljob_worker.supervisor.rendezvous import meet
        from rljob_worker.training.choosing import choose_allocation
        from rljob_worker.training.session import run_trainer

        torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"].partition(",")[0]))
        check_device(assignment.accelerator, local_rank)
        nccl_log = have_nccl_tell(Path(assignment.scratch), rank)
        reporter.progress("waiting for the other ranks")
        store = meet(assignment, rank, size, self.plan.trainer_pods)
        ranks = Ranks.join(store, rank, size, local_rank, assignment.accelerator)
        reporter.send("started", pid=os.getpid())
        if self.plan.provisional:
            return Outcome(ending=Ending.DONE, choice=choose_allocation(assignment, self.spec, ranks, reporter))
        if size > 1:
            check_ranks(ranks, len(self.names), nccl_log, reporter)
        run_trainer(assignment, self.spec, ranks, reporter)
        ranks.barrier()
        return outcome(Ending.DONE)

    def _generate(self, reporter: Reporter) -> Outcome:
        if self.assignment.accelerator == "cuda":
            # In a process that ends, since a driver that is started here would keep memory from vLLM or SGLang.
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as apart:
                apart.submit(_check_gpus, devices_of(self.plan, "generation")).result()

        from rljob_worker.generation.server import run_server

        reporter.send("started", pid=os.getpid())
        run_server(self.assignment, self.spec)
        return outcome(Ending.PREEMPTED, "Preempted", "Stopped on request.")


def _check_gpus(count: int) -> None:
    from rljob_worker.runtime.checkup import check_device

    for number in range(count):
        check_device("cuda", number)


def _explain(error: BaseException, who: str) -> Outcome:
    result = outcome_of_error(error, who)
    if result.reason == PEER_LOST:
        time.sleep(_PEER_LOST_DELAY_SECONDS)
        return result.model_copy(update={"time": time.time()})
    if result.reason == "WorkerError":
        log.error("unexpected error", exc_info=error)
    elif error.__cause__:
        log.error("caused by", exc_info=error.__cause__)
    return result
