"""A reward process. It reads requests from standard input, and writes replies to standard output as JSON Lines.

The process that is started only stands guard over a fork that does the work. Code that is stuck in C cannot notice
that its parent died, so the guard does, and ends the fork with everything that it started.
"""

import asyncio
import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, BinaryIO

from rljob_api.errors import UserError
from rljob_worker.rewards.grade import Misuse
from rljob_worker.rewards.request_format import read_requests
from rljob_worker.runtime.machine import die_with_parent
from rljob_worker.runtime.pinned_code import pin, pinned
from rljob_worker.runtime.user_code import describe_error, own_traceback

_WATCH_SECONDS = 0.05


class _News:
    """What each reply carries beside its result: warnings, and the code that was read since the last one."""

    def __init__(self) -> None:
        self._warnings: list[str] = []
        self._told = set(pinned())
        self.warn = self._warnings.append

    def take(self) -> dict[str, Any]:
        code = {path: text for path, text in pinned().items() if path not in self._told}
        warnings, self._warnings[:] = list(self._warnings), []
        self._told.update(code)
        return {"warnings": warnings, "code": code}


def main(parent: int) -> None:
    requests, replies = read_requests(os.dup(0)), os.fdopen(os.dup(1), "wb")
    # What user code prints goes to the log, and it has nothing to read.
    os.dup2(2, 1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # the guard asks for it instead
    guard = os.getpid()
    if worker := os.fork():
        _guard(parent, worker, replies)
    die_with_parent(guard)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    _serve(requests, replies)


def _guard(parent: int, worker: int, replies: BinaryIO) -> None:
    try:
        while os.getppid() == parent and signal.SIGTERM not in signal.sigpending():
            time.sleep(_WATCH_SECONDS)
            ended, status = os.waitpid(worker, os.WNOHANG)
            if ended:
                code = os.waitstatus_to_exitcode(status)
                cause = f"exit code {code}" if code >= 0 else signal.Signals(-code).name
                _send(replies, {"ended": f"its process ended with {cause}"})
                return
        os.kill(worker, signal.SIGKILL)
        os.waitpid(worker, 0)
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)


def _serve(requests: Iterator[dict[str, Any]], replies: BinaryIO) -> None:
    """The first request says which reward this is. Calls run on the main thread, where user code may set alarms."""
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    setup = next(requests)
    pin(setup["code"])
    news = _News()
    try:
        scorer = _create_scorer(setup, news.warn)
    except (Misuse, UserError) as error:
        _send(replies, {"id": setup["id"], "misuse": str(error), "complete": isinstance(error, UserError)})
        return
    kind = {"per_completion": scorer.per_completion, "is_async": scorer.is_async, "takes_ids": scorer.takes_ids}
    _send(replies, {"id": setup["id"], **kind, **news.take()})

    async def answer(request: dict[str, Any]) -> None:
        reply: dict[str, Any]
        try:
            reply = {"grades": [vars(grade) for grade in await scorer(request["row"], request["samples"])]}
        except Misuse as error:
            reply = {"misuse": str(error)}
        except BaseException as error:
            reply = {"error": describe_error(error), "traceback": own_traceback(error)}
        _send(replies, {"id": request["id"], **reply, **news.take()})

    def listen() -> None:
        for request in requests:
            asyncio.run_coroutine_threadsafe(answer(request), loop)

    if scorer.is_async:
        threading.Thread(target=listen, daemon=True).start()
        loop.run_forever()
    for request in requests:
        # Outside of the loop, so that a plain function may call asyncio.run itself.
        with suppress(StopIteration):
            answer(request).send(None)


def _create_scorer(setup: dict[str, Any], warn: Callable[[str], None]) -> Any:
    if setup["type"] == "math":
        from rljob_worker.rewards.verifier import MathVerifier

        return MathVerifier()
    from rljob_worker.rewards.functions import Job, UserFunction

    job = Job(**setup["job"])
    function = UserFunction(setup["function"], setup["field"], setup["signature"], setup["args"], job, warn)
    if setup["row"]:
        function.check(setup["row"])
    return function


def _send(replies: BinaryIO, message: dict[str, Any]) -> None:
    replies.write(f"{json.dumps(message)}\n".encode())
    replies.flush()


if __name__ == "__main__":
    main(int(sys.argv[1]))
