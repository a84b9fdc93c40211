"""Writes metrics.jsonl and samples.jsonl, so that every step is in them once, also after a restart."""

import json
import logging
import math
import os
import threading
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any, BinaryIO

from rljob_worker.output.lines import METRICS, SAMPLES, whole_lines
from rljob_worker.output.record import Ownership
from rljob_worker.output.store import Store

log = logging.getLogger(__name__)

_UPLOAD_SECONDS = 30.0
_UPLOAD_TIME_SHARE = 0.05


class StepFiles:
    def __init__(self, store: Store, claim: Ownership, live: Path, history: Store, step: int) -> None:
        """Starts from `history`'s lines up to a step."""
        self._store, self._claim, self._live = store, claim, Store(str(live))
        self._files: dict[str, BinaryIO] = {}
        self._syncing, self._closed = threading.Lock(), threading.Event()
        self._uploaded: dict[str, int] = {}
        for name in (SAMPLES, METRICS):
            # A new file takes the name, so an earlier attempt that still runs appends to one that nobody reads.
            with self._live.writing(name) as kept, suppress(FileNotFoundError), history.reading(name) as old:
                kept.writelines(line for _, line in takewhile(lambda entry: entry[0] <= step, whole_lines(old)))
            self._files[name] = (live / name).open("ab")
        if store.local is None:
            threading.Thread(target=self._upload_now_and_then, name="uploads", daemon=True).start()

    def append(self, name: str, rows: Iterable[Mapping[str, Any]]) -> None:
        self._files[name].write(b"".join(map(json_line, rows)))
        self._files[name].flush()

    def sync(self) -> None:
        """Makes every line so far durable."""
        with self._syncing:
            for name, file in self._files.items():
                if self._store.local:
                    os.fsync(file.fileno())
                elif (size := os.fstat(file.fileno()).st_size) != self._uploaded.get(name):
                    self._claim.check()
                    self._store.copy_from(self._live, name)
                    self._uploaded[name] = size

    def close(self) -> None:
        self._closed.set()
        self._sync_if_possible()
        with self._syncing:
            while self._files:
                with suppress(OSError):
                    self._files.popitem()[1].close()

    def _upload_now_and_then(self) -> None:
        took = 0.0
        while not self._closed.wait(max(_UPLOAD_SECONDS, took / _UPLOAD_TIME_SHARE)):
            start = time.monotonic()
            self._sync_if_possible()
            took = time.monotonic() - start

    def _sync_if_possible(self) -> None:
        try:
            self.sync()
        except Exception as error:  # checkpoints and the job's end sync too, and there a failure counts
            log.warning("could not save %s: %s", METRICS, error)


def json_line(row: Mapping[str, Any]) -> bytes:
    text = json.dumps(_finite(row), ensure_ascii=False, default=str)
    # Some readers split lines at these too.
    for separator in "\x85\u2028\u2029":
        text = text.replace(separator, f"\\u{ord(separator):04x}")
    return text.encode(errors="replace") + b"\n"


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity. They become null."""
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
