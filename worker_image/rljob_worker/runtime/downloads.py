"""A long download is progress, on whichever pod it happens."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from rljob_worker.runtime.outages import is_waiting
from rljob_worker.runtime.ranks import Ranks
from rljob_worker.runtime.reporting import Reporter

_BEAT_SECONDS = 0.5
_MORE_THAN_LOG_LINES = 4096


@contextmanager
def downloading(activity: str, ranks: Ranks, reporter: Reporter, counted: str = "write_chars") -> Iterator[None]:
    """A collective, inside which no other may run. All ranks report progress while any writes bytes or waits.

    For an upload, what is `counted` is "read_chars".
    """
    done = threading.Event()

    def beat() -> None:
        with suppress(RuntimeError):  # a lost rank; the next collective says so
            while True:
                before = _bytes_moved(counted)
                finished = done.wait(_BEAT_SECONDS)
                moved_here = _bytes_moved(counted) - before > _MORE_THAN_LOG_LINES
                news = ranks.all_gather((finished, is_waiting() or moved_here))
                if any(moved for _, moved in news):
                    reporter.progress()
                if all(finished for finished, _ in news):
                    return

    reporter.progress(activity)
    heart = threading.Thread(target=beat, name="downloads", daemon=True)
    heart.start()
    try:
        yield
    finally:
        done.set()
    heart.join()


def _bytes_moved(counted: str) -> int:
    try:
        return int(getattr(psutil.Process().io_counters(), counted))
    except (AttributeError, OSError, ValueError, psutil.Error):  # macOS and some sandboxes do not count by process
        return network.bytes_recv + network.bytes_sent if (network := psutil.net_io_counters()) else 0
