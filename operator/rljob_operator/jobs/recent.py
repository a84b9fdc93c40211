"""The lines of metrics.jsonl that a job's stored history lacks. They are small enough to be written at every poll."""

import base64
import gzip
import json
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from rljob_operator.jobs.history import History, Json, names_of

MAX_BYTES = 64 << 10  # before compression
_KEY = "recent.json.gz"


def recent_name(job: Mapping[str, Any]) -> str:
    return f"{names_of(job).stem}-recent"


@dataclass
class Recent:
    attempt: int | None
    after: int  # the stored history's last step
    pages: list[bytes] = field(default_factory=list)  # as the trainer sent them, which takes far less memory
    full: bool = False

    def add(self, page: bytes) -> bool:
        """Once a page has not fitted no other is taken, since the curves must have no gap."""
        self.full |= sum(map(len, self.pages)) + len(page) > MAX_BYTES
        if not self.full:
            self.pages.append(page)
        return not self.full

    def as_config_map(self, job: Mapping[str, Any]) -> Json:
        names = names_of(job)
        content = b"[%s,[%s]]" % (json.dumps([self.attempt, self.after]).encode(), b",".join(self.pages))
        metadata = {"name": recent_name(job), "namespace": names.namespace, "ownerReferences": [names.reference]}
        packed = base64.b64encode(gzip.compress(content, compresslevel=6, mtime=0)).decode()
        return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "binaryData": {_KEY: packed}}


def add_recent(history: History, config_map: Mapping[str, Any]) -> None:
    """Only if the lines go on from this history: they may be of an abandoned attempt, or of a newer history."""
    with suppress(KeyError, TypeError, ValueError, zlib.error):
        packed = base64.b64decode(config_map["binaryData"][_KEY])
        (attempt, after), pages = json.loads(zlib.decompressobj(wbits=31).decompress(packed, 2 * MAX_BYTES))
        if attempt == history.attempt and after <= history.curves.last_step and not history.outdated:
            history.curves.extend(line for page in pages for line in page)
