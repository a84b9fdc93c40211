"""User code for jobs under test. Files in the working directory tell it what to do."""

import os
import time
from pathlib import Path


def variety(completions, **_):
    return [len(set(str(completion))) / 10 for completion in completions]


def before_step(step):
    """Runs `once-at-STEP` or `always-at-STEP` as Python, and waits while `hold` names this step or an earlier one."""
    for script in Path().glob(f"*-at-{step}"):
        code = script.read_text()
        if script.name.startswith("once"):
            script.unlink()
        exec(code, {"os": os, "time": time})
    while _is_held(step):
        Path("holding").write_text(str(step))
        time.sleep(0.02)


def _is_held(step):
    try:
        return int(Path("hold").read_text() or 0) <= step
    except FileNotFoundError:
        return False
