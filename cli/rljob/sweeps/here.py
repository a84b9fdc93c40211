"""A sweep on this machine. Each run is what `rljob run` would start, with a share of the devices."""

import os
import shlex
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import IO

from rljob.folders import FolderSource
from rljob.local.command import check_job, counting_interruptions, same_command
from rljob.local.devices import Devices
from rljob.local.display import short_path
from rljob.local.order import DEFAULT_OUTPUTS, home_of, place_jobs
from rljob.local.overwrite import remove_outputs
from rljob.local.process import Process, Starter, start_python
from rljob.local.runner import LocalRun
from rljob.sweeps.grid import Sweep
from rljob.sweeps.schedule import Schedule
from rljob.sweeps.table import Row, finish, link_to, listing
from rljob.terminal import printable
from rljob_api.errors import UserError
from rljob_api.plan import make_plan
from rljob_api.spec import RLJob
from rljob_api.status import JobStatus


def sweep_here(
    sweep: Sweep,
    output: str | None,
    parallel: int,
    overwrite: bool = False,
    metric: str | None = None,
    starter: Starter = start_python,
    dry_run: bool = False,
) -> None:
    for job in sweep.jobs:
        check_job(sweep.manifest, job)
    machine = _Machine(sweep, output or f"{DEFAULT_OUTPUTS}/{sweep.name}", parallel, starter)
    if dry_run:
        print(listing(sweep.jobs))
        return
    if overwrite:
        remove_outputs(sweep.manifest, list(machine.placed.values()))
    homes = {name: home_of(placed) for name, placed in machine.placed.items()}
    root = Path(os.path.commonpath(list(homes.values())))
    print(f"Running {len(sweep.jobs)} jobs of {sweep.name}, {parallel} at a time, into {short_path(root)}", flush=True)
    schedule = Schedule(sweep, machine, parallel)
    with counting_interruptions() as signals, machine.stack:
        schedule.run(lambda: len(signals))
    if signals:
        print(f"Stopped. {same_command(overwrite)} goes on with the sweep.", flush=True)
        sys.exit(128 + signals[0])
    source = FolderSource(list(homes.values()))
    found = {job["folder"]: job for job, _ in source.jobs([])[0]}
    rows = [
        Row.of(job, found.get(str(homes[job.name].resolve())), source, schedule.errors.get(job.name))
        for job in sweep.compared
    ]
    finish(rows, metric, link_to(shlex.quote(short_path(root)), sweep.query))


class _Machine:
    pause_seconds = 0.2

    def __init__(self, sweep: Sweep, output: str, parallel: int, starter: Starter) -> None:
        self._manifest, self._starter, self._sharing = sweep.manifest, starter, min(parallel, len(sweep.compared))
        self.placed = {each.job.name: each for each in place_jobs(replace(sweep.manifest, jobs=sweep.jobs), output)}
        self.stack = ExitStack()  # kills whatever still runs
        self._devices = {job.name: Devices.find(job.spec, make_plan(job.spec)) for job in sweep.jobs}
        self._runs: dict[str, LocalRun] = {}
        self._gpus: dict[str, list[str]] = {}  # of each run under way

    def has_room(self, job: RLJob) -> bool:
        devices = self._devices[job.name]
        return not devices.gpus or len(self._free_gpus(devices)) >= devices.needed

    def start(self, job: RLJob) -> None:
        placed, devices = self.placed[job.name], self._devices[job.name]
        # A run takes the machine's first GPUs, so its own stand in for those.
        own = dict(zip(devices.gpus, self._free_gpus(devices)[: devices.needed], strict=False))

        def start_worker(variables: Mapping[str, str], directory: Path, log: IO[bytes] | None) -> Process:
            asked = filter(None, variables["CUDA_VISIBLE_DEVICES"].split(","))
            share = {"CUDA_VISIBLE_DEVICES": ",".join(own[gpu] for gpu in asked)}
            if "OMP_NUM_THREADS" not in os.environ and variables["OMP_NUM_THREADS"] == str(run.devices.threads):
                share["OMP_NUM_THREADS"] = str(max(1, run.devices.threads // self._sharing))
            return self._starter({**variables, **share}, directory, log)

        run = LocalRun(self._manifest, placed, starter=start_worker)
        try:
            self._runs[job.name] = self.stack.enter_context(run)
        except OSError as error:
            raise UserError(f"{error}. Mend that, and run the same command again.") from None
        self._gpus[job.name] = list(own.values())
        for warning in run.start.warnings:
            print(printable(f"warning: {job.name}: {warning}"))

    def poll(self, job: RLJob) -> tuple[JobStatus, bool]:
        run = self._runs[job.name]
        if not run.over:
            run.tick()
        if run.over:
            run.__exit__()
            del self._gpus[job.name]
        return run.status, run.over

    def interrupt(self, job: RLJob) -> bool:
        self._runs[job.name].suspend()
        return True

    def _free_gpus(self, devices: Devices) -> list[str]:
        return [gpu for gpu in devices.gpus if not any(gpu in taken for taken in self._gpus.values())]
