"""A process's memory as Linux counts it. `getrusage` will not do: a new program starts with its parent's peak."""

import re
from pathlib import Path
from typing import Literal

MIB, GIB = 1 << 20, 1 << 30


def resident_bytes(field: Literal["VmRSS", "VmHWM"], pid: int | str = "self") -> int:
    """`VmRSS` is now and `VmHWM` the peak. A process that has ended has 0."""
    found = re.search(rf"{field}:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) << 10 if found else 0
