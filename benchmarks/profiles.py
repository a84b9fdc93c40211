"""The top rows of a step's profile."""

import json
from collections import Counter
from pathlib import Path

_ON_GPU = ("kernel", "gpu_memcpy", "gpu_memset")


def top_rows(trace: Path, count: int = 25) -> str:
    """A GPU's kernels, or else the CPU's operators, whose times include those that they call."""
    events = [event for event in json.loads(trace.read_bytes())["traceEvents"] if event.get("ph") == "X"]
    kernels = [event for event in events if event.get("cat") in _ON_GPU]
    rows = kernels or [event for event in events if event.get("cat") == "cpu_op"]
    times: Counter[str] = Counter()
    for event in rows:
        times[event["name"]] += event["dur"]
    calls = Counter(event["name"] for event in rows)
    span = max(event["ts"] + event["dur"] for event in rows) - min(event["ts"] for event in rows)
    busy = f", in which the GPU was busy {times.total() / span:.0%} of the time" if kernels else ""
    lines = [f"{time / span:6.1%} {calls[name]:>8} {name[:100]}" for name, time in times.most_common(count)]
    return "\n".join([f"A profiled step took {span / 1e6:.2f} s{busy}.", " share    calls", *lines])
