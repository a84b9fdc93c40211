"""The process that loads an agent's code once, and forks for each connection. No fork outlives it."""

import os
import random
import signal
import socket
import sys
import time
import traceback
from contextlib import ExitStack, suppress
from multiprocessing.connection import wait

from rljob_api.errors import UserError
from rljob_worker.runtime.channel import Link
from rljob_worker.runtime.pinned_code import pin, pinned
from rljob_worker.runtime.remote_objects import Lender
from rljob_worker.tools.base import Broken
from rljob_worker.tools.equipment import Equipment
from rljob_worker.tools.stage import Stage

CLOSE_SECONDS = 10.0  # for an episode's environment to close in
_REAP_SECONDS = 0.1


class _Stopped(KeyboardInterrupt):
    """Of the few kinds that asyncio lets through."""


def main() -> None:
    owner = Link(socket.socket(fileno=int(sys.argv[1])))
    os.set_inheritable(owner.fileno(), False)
    spec, code, address = owner.receive()
    pin(code)
    try:
        equipment = Equipment(spec)
    except UserError as error:
        owner.send(error)
        return
    forks: set[int] = set()
    with socket.create_server(address, family=socket.AF_UNIX, backlog=4096) as listener:
        owner.send(pinned())
        while not owner.has_message():  # the only one is its end
            if listener in wait([listener, owner.fileno()], _REAP_SECONDS):
                with listener.accept()[0] as connection:
                    if not (fork := os.fork()):
                        listener.close()
                        owner.close()
                        _serve(equipment, Link(connection), f"{address}-{os.getpid()}")
                    forks.add(fork)
            _reap(forks)
    _end(forks)


def _serve(equipment: Equipment, link: Link, address: str) -> None:
    def stop(*_: object) -> None:
        raise _Stopped

    try:
        os.setsid()
        random.seed()
        if numpy := sys.modules.get("numpy"):
            numpy.random.seed()  # else all episodes would draw the same numbers
        signal.signal(signal.SIGTERM, stop)
        with ExitStack() as closing, suppress(EOFError, ConnectionError, _Stopped):
            stage = Stage(equipment, closing)
            lender = Lender(address, lambda: stage.environment and stage.environment.shown, stage.run)
            closing.callback(lender.close)
            link.send((os.getpid(), address))
            try:
                while True:
                    lender.serve_until_readable(link)
                    method, *arguments = link.receive()
                    try:
                        link.send(getattr(stage, method)(*arguments))
                    except (Broken, UserError) as error:
                        link.send(error)
            finally:
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def _reap(forks: set[int]) -> None:
    """What a fork has started goes with it."""
    for fork in [fork for fork in forks if os.waitpid(fork, os.WNOHANG)[0]]:
        _signal(fork, signal.SIGKILL)
        forks.remove(fork)


def _end(forks: set[int]) -> None:
    for fork in forks:
        os.kill(fork, signal.SIGTERM)
    deadline = time.monotonic() + CLOSE_SECONDS
    while forks:
        for fork in forks if time.monotonic() > deadline else ():
            os.kill(fork, signal.SIGKILL)
        time.sleep(0.02)
        _reap(forks)


def _signal(group: int, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(group, number)
