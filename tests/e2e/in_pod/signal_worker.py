"""Does `kill`, `freeze` or `kill-in-transfer` to this pod's worker. The pod must share its process namespace."""

import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

STAGING = Path("/scratch/weights")


def transferring():
    """Whether the newest version still lacks its manifest, which is written last."""
    versions = sorted(STAGING.glob("*"), key=lambda version: [int(part) for part in version.name.split("-")])
    return bool(versions) and not (versions[-1] / "manifest.json").exists()


def freeze(processes):
    for process in processes:
        process.suspend()
    while any(process.status() != psutil.STATUS_STOPPED for process in processes):
        time.sleep(0.001)


def freeze_in_transfer(processes):
    while True:
        if transferring():
            freeze(processes)
            if transferring():
                return
            for process in processes:
                process.resume()
        time.sleep(0.001)


def main(action):
    processes = [process for process in psutil.process_iter() if process.cmdline()[1:] == ["-m", "rljob_worker"]]
    assert processes, "no worker runs here"
    (freeze_in_transfer if action == "kill-in-transfer" else freeze)(processes)
    print(action, flush=True)
    if action != "freeze":
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()


if __name__ == "__main__":
    main(sys.argv[1])
