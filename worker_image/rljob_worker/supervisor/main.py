"""The supervisor. It never imports torch, so it answers from its first second and whatever the ranks are doing."""

import asyncio
import json
import logging
import os
import signal
import sys
import time
from contextlib import AsyncExitStack, suppress
from pathlib import Path

from aiohttp import web

from rljob_api.auto.choice import with_choice
from rljob_api.errors import UserError
from rljob_api.plan import make_plan
from rljob_api.protocol import ASSIGNMENT_VARIABLE, Assignment, Ending, Outcome, Report
from rljob_api.spec import RLJobSpec
from rljob_api.validation import parse_job
from rljob_worker.runtime.logs import Redactor, set_up_logging
from rljob_worker.runtime.out_of_memory import halving_warning
from rljob_worker.runtime.reporting import REHEARSAL_NOTE, StopFlag
from rljob_worker.supervisor.launcher import DUMP_STACKS, STOP_SIGNALS, Launcher
from rljob_worker.supervisor.outcomes import last_words, outcome_of_error, outcome_of_exit
from rljob_worker.supervisor.routes import Routes
from rljob_worker.supervisor.state import STALLED, WorkerState

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.1
_TIDY_UP_SECONDS = 1.0
_MAX_MESSAGE_BYTES = 64 << 20
_EXIT_STATUS = {Ending.DONE: 0, Ending.FAILED: 2, Ending.RETRY: 1, Ending.PREEMPTED: 128 + signal.SIGTERM}


def main() -> int:
    if ASSIGNMENT_VARIABLE not in os.environ:
        print(f"{ASSIGNMENT_VARIABLE} is not set. The operator or `rljob run` starts a worker.", file=sys.stderr)
        return 2
    assignment = Assignment.model_validate_json(os.environ[ASSIGNMENT_VARIABLE])
    # The operator cannot know which family a pod's address will be of.
    if assignment.host == "0.0.0.0" and ":" in assignment.advertised_host:
        assignment = assignment.model_copy(update={"host": "::"})
    return supervise(assignment)


def supervise(assignment: Assignment) -> int:
    """Runs the worker to its end, leaves its Outcome, and gives the exit status."""
    name, redact, report = f"{assignment.role} {assignment.index}", Redactor(), None
    set_up_logging(assignment.job_name, name, redact)
    try:
        spec = _read_spec(assignment)
        set_up_logging(assignment.job_name, name, redact := Redactor(spec))
        supervisor = _Supervisor(Launcher(assignment, spec, make_plan(spec), StopFlag(), redact))
        result, report = asyncio.run(supervisor.run()), supervisor.state.report
    except (UserError, OSError) as error:
        result = outcome_of_error(error, name)
    level = logging.INFO if result.ending in (Ending.DONE, Ending.PREEMPTED) else logging.ERROR
    log.log(level, "%s", f"{result.reason}: {result.message}" if result.reason else "finished")
    Path(assignment.outcome_file).write_text(last_words(result, report, redact), encoding="utf-8")
    return _EXIT_STATUS[result.ending]


def _read_spec(assignment: Assignment) -> RLJobSpec:
    written = json.loads(Path(assignment.spec_file).read_bytes())
    spec = with_choice(parse_job({"metadata": {"name": "job"}, "spec": written}).spec, assignment.choice)
    tokens = assignment.micro_batch_tokens
    return spec.model_copy(update={"max_tokens_per_micro_batch": tokens}) if tokens else spec


class _Supervisor:
    def __init__(self, launcher: Launcher) -> None:
        """Forks the launcher, while this process still has no thread, loop or socket to pass on."""
        self._launcher, assignment, ranks = launcher, launcher.assignment, len(launcher.names)
        report = Report(attempt=assignment.attempt, activity="starting", rehearsal=launcher.spec.rehearsal)
        self.state = WorkerState(assignment, launcher.spec, ranks, launcher.redact, report, time.monotonic())
        for warning in ([REHEARSAL_NOTE] if launcher.spec.rehearsal else []) + list(launcher.plan.warnings):
            self.state.warn(warning)
        if assignment.micro_batch_tokens:
            self.state.warn(halving_warning("An earlier attempt", assignment.micro_batch_tokens))
        Path(assignment.scratch).mkdir(parents=True, exist_ok=True)
        pipes, parent = [os.pipe() for _ in range(1 + ranks)], os.getpid()
        self._child = os.fork()
        for read_end, write_end in pipes:
            os.close(write_end if self._child else read_end)
        if self._child == 0:
            own, *of_ranks = (os.fdopen(write_end, "wb") for _, write_end in pipes)
            launcher.run(parent, own, of_ranks)
        with suppress(OSError):
            os.setpgid(self._child, self._child)  # the child does too; whichever comes first
        self._pipes = dict(zip([None, *range(ranks)], (read_end for read_end, _ in pipes), strict=True))
        self._child_status: int | None = None

    async def run(self) -> Outcome:
        for number in STOP_SIGNALS:
            asyncio.get_running_loop().add_signal_handler(number, self._request_stop)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        routes = Routes(self.state)
        async with AsyncExitStack() as stack:
            try:
                if self._launcher.trains:  # a generation server answers for itself
                    await self._serve(routes, stack)
                result = await self._watch()
            finally:
                await self._end_ranks()
            if result.ending in (Ending.DONE, Ending.FAILED):
                await routes.let_follower_catch_up()
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # the Outcome is yet to be written
        return result

    async def _serve(self, routes: Routes, stack: AsyncExitStack) -> None:
        runner = web.AppRunner(routes.application(), access_log=None, shutdown_timeout=0.5)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, self.state.assignment.host, self.state.assignment.port).start()

    async def _watch(self) -> Outcome:
        listeners = [asyncio.create_task(self._listen(rank, pipe)) for rank, pipe in self._pipes.items()]
        while not (result := self.state.verdict(time.monotonic())):
            if (status := self._reap()) is not None:
                await asyncio.wait(listeners, timeout=_TIDY_UP_SECONDS)
                return self.state.verdict(time.monotonic()) or outcome_of_exit(status, "the worker", False)
            await asyncio.sleep(_TICK_SECONDS)
        if result.reason == STALLED:
            for pid in self.state.pids:
                _send(pid, DUMP_STACKS)
                await asyncio.sleep(_TIDY_UP_SECONDS / 2)
        return result

    async def _listen(self, rank: int | None, pipe: int) -> None:
        reader = asyncio.StreamReader(_MAX_MESSAGE_BYTES)
        connect = asyncio.get_running_loop().connect_read_pipe
        await connect(lambda: asyncio.StreamReaderProtocol(reader), os.fdopen(pipe, "rb"))
        async for line in reader:
            with suppress(json.JSONDecodeError):  # the rank was killed in mid-sentence
                self.state.hear(rank, json.loads(line), time.monotonic())

    def _request_stop(self) -> None:
        self.state.request_stop(time.monotonic())
        self._launcher.stop.set()
        log.info("asked to stop")
        if not self._launcher.trains:
            for pid in self.state.pids:
                _send(pid, signal.SIGTERM)

    async def _end_ranks(self) -> None:
        # Ranks that have all had their say get a moment to remove their temporary files.
        deadline = time.monotonic() + (_TIDY_UP_SECONDS if len(self.state.endings) == self.state.ranks else 0)
        while self._reap() is None and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        _send(-self._child, signal.SIGKILL)
        while self._reap() is None:
            await asyncio.sleep(0.01)

    def _reap(self) -> int | None:
        """The launcher's exit status, once it has one. In a container, every orphan is ours to reap too."""
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._child:
                    self._child_status = os.waitstatus_to_exitcode(ended[1])
        return self._child_status


def _send(pid: int, signal_number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.kill(pid, signal_number)
