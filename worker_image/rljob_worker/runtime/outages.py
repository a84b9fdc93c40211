"""Waits for a hub or a store that is down, so that an outage costs no restarts. No torch here."""

import math
import os
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from rljob_api.errors import UserError
from rljob_worker.runtime.reporting import Reporter

_T = TypeVar("_T")

PATIENCE_VARIABLE = "RLJOB_OUTAGE_SECONDS"
_PATIENCE_SECONDS = 3600
_FIRST_PAUSE_SECONDS, _MAX_PAUSE_SECONDS = 1.0, 60.0
_BEAT_SECONDS = 0.25


class Misconfigured(Exception):
    """No outage: no request to this service can succeed."""


@dataclass
class _Waiter:
    reporter: Reporter
    patience: float
    waiting: bool = False


_waiters: list[_Waiter] = []


@contextmanager
def waiting_out_outages(reporter: Reporter) -> Iterator[None]:
    """For a job. Outside of this, as under `rljob data`, someone is watching, and an outage is an error at once."""
    try:
        patience = float(os.environ.get(PATIENCE_VARIABLE) or _PATIENCE_SECONDS)
    except ValueError:
        patience = math.nan
    if not patience >= 0:
        raise UserError(f"{PATIENCE_VARIABLE} must be a number of seconds, such as {_PATIENCE_SECONDS}.")
    _waiters.append(_Waiter(reporter, patience))
    try:
        yield
    finally:
        _waiters.pop()


def may_pass(status: int) -> bool:
    """Whether the same request may get a better HTTP status later."""
    return status in (408, 425, 429) or status >= 500


def is_waiting() -> bool:
    return any(waiter.waiting for waiter in _waiters)


def wait_out(fetch: Callable[[], _T]) -> _T:
    """Calls it again for as long as it raises ConnectionError."""
    if not _waiters:
        return fetch()
    waiter, pause, deadline = _waiters[-1], _FIRST_PAUSE_SECONDS, math.inf
    try:
        while True:
            try:
                return fetch()
            except ConnectionError as error:
                deadline = min(deadline, time.monotonic() + waiter.patience)
                if time.monotonic() >= deadline:
                    raise
                if not waiter.waiting:
                    waiter.reporter.warn(f"Waiting up to {waiter.patience:g} s for an outage to end. {error}")
                waiter.waiting = True
            until = min(deadline, time.monotonic() + pause * random.uniform(0.5, 1))
            while time.monotonic() < until:
                waiter.reporter.progress("waiting for an outage to end")
                time.sleep(_BEAT_SECONDS)
            pause = min(2 * pause, _MAX_PAUSE_SECONDS)
    finally:
        waiter.waiting = False
