"""Does `kill`, `freeze` or `kill-in-transfer` to this pod's server. The pod must share its process namespace."""

import os
import signal
import sys
import time
from pathlib import Path

import psutil

STAGING = Path("/scratch/weights")


def transferring():
    """Whether the newest version still lacks its manifest, which is written last."""
    versions = sorted(STAGING.glob("*"), key=lambda version: [int(part) for part in version.name.split("-")])
    return bool(versions) and not (versions[-1] / "manifest.json").exists()


def freeze_in_transfer(server):
    while True:
        if transferring():
            server.suspend()
            while server.status() != psutil.STATUS_STOPPED:
                time.sleep(0.001)
            if transferring():
                return
            server.resume()
        time.sleep(0.001)


def main(action):
    workers = [process for process in psutil.process_iter() if process.cmdline()[1:] == ["-m", "rljob_worker"]]
    server = min(workers, key=lambda process: process.pid)
    if action == "kill-in-transfer":
        freeze_in_transfer(server)
    print(action, flush=True)
    os.kill(server.pid, signal.SIGSTOP if action == "freeze" else signal.SIGKILL)


if __name__ == "__main__":
    main(sys.argv[1])
