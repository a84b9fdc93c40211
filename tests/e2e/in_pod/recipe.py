"""The reward and the hook of the tiny jobs."""

import time
from pathlib import Path

HURRY, DAWDLE = Path("/tmp/hurry"), Path("/tmp/dawdle")


def letters(completions, **columns):
    return [sum(map(str.isalpha, text)) / max(len(text), 1) for text in completions]


def linger(step):
    """Keeps the job running, ever slower, until the test is done with it. A fixed pace would race the test."""
    deadline = time.monotonic() + step / 8
    while time.monotonic() < deadline and not HURRY.exists():
        time.sleep(0.1)


def dawdle(step):
    """Makes the trainer far slower than its servers, from when the test says so."""
    deadline = time.monotonic() + 15
    while time.monotonic() < deadline and DAWDLE.exists() and not HURRY.exists():
        time.sleep(0.1)


def plod(step):
    """For a job that must last for hours."""
    if not HURRY.exists():
        time.sleep(4)
