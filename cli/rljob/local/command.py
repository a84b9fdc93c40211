"""Checks all of a file's jobs, then runs them one after another."""

import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rljob.local.devices import Devices
from rljob.local.display import Display, short_path
from rljob.local.order import place_jobs, place_one
from rljob.local.overwrite import remove_outputs
from rljob.local.process import Starter, start_python
from rljob.local.runner import LocalRun
from rljob.local.summary import summarize
from rljob.local.surroundings import environment, laid_out_files
from rljob.model_checks import check_models
from rljob.preflight import require_files
from rljob.terminal import printable
from rljob_api.errors import ManifestError, UserError
from rljob_api.manifest import Manifest
from rljob_api.plan import make_plan
from rljob_api.spec import RLJob
from rljob_api.status import Phase

_TICK_SECONDS = 0.2


def run_manifest(
    manifest: Manifest,
    output: str | None,
    verbose: bool = False,
    starter: Starter = start_python,
    only: str | None = None,
    overwrite: bool = False,
) -> None:
    """Returns only if every job, or the `only` one, has succeeded."""
    jobs = manifest.chosen(only)
    for job in jobs:
        check_job(manifest, job)
    order = [place_one(manifest, jobs[0], output)] if only else place_jobs(manifest, output)
    if overwrite:
        remove_outputs(manifest, order)
    for number, placed in enumerate(order):
        print(end="\n" if number else "")
        with LocalRun(manifest, placed, verbose, starter) as run:
            if run.start.finished:
                print(f"{run.job.name} has already finished. To train it again, add --overwrite.")
                for warning in run.start.warnings:
                    print(printable(f"warning: {warning}"))
            else:
                _follow(run, verbose, overwrite)
            print(f"\n{summarize(run.store, run.spec)}", flush=True)


def check_job(manifest: Manifest, job: RLJob) -> None:
    if job.spec.suspend:
        raise ManifestError("spec.suspend: is true, so nothing would run. Add --set suspend=false.")
    plan = make_plan(job.spec)
    if plan.generation and plan.generation.decoupled and not plan.generation_replicas:
        raise ManifestError("spec.generation.replicas: is 0, and nothing here would raise it. Set it to 1 or more.")
    require_files(manifest, job)
    check_models(manifest, job.spec, plan)
    laid_out_files(manifest, job)
    environment(manifest, job)
    Devices.find(job.spec, plan)


@contextmanager
def counting_interruptions() -> Iterator[list[int]]:
    """The signals so far, which meanwhile end nothing."""
    signals: list[int] = []
    handlers = {
        number: signal.signal(number, lambda number, _: signals.append(number))
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield signals
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def same_command(overwrite: bool) -> str:
    return "The same command without --overwrite" if overwrite else "The same command"


def _follow(run: LocalRun, verbose: bool, overwrite: bool) -> None:
    with counting_interruptions() as signals, Display(run, plain=verbose) as display:
        display.say(_introduction(run))
        for note in run.notes:
            display.say(f"note: {note}")
        while not run.over and len(signals) < 2:
            if signals and not run.status.finished:
                display.say("Stopping after a checkpoint. Press Ctrl-C again to stop at once.")
                run.suspend()
            run.tick()
            display.update()
            time.sleep(_TICK_SECONDS)
    if run.status.phase is Phase.FAILED:
        raise _failure(run, verbose)
    if run.status.phase is not Phase.SUCCEEDED:
        step = run.status.progress.checkpoint_step
        does = f"resumes from step {step}" if step else "starts it again"
        print(f"Stopped. {same_command(overwrite)} {does}.", flush=True)
        sys.exit(128 + signals[0])
    if of_the_model := run.status.message.partition(". ")[2]:
        print(printable(of_the_model))


def _introduction(run: LocalRun) -> str:
    plan, device = run.plan, "GPU" if run.devices.gpus else "CPU"
    count = run.spec.devices or plan.trainer_devices + plan.generation_devices
    devices = f"{count} {device} process{'es' if count > 1 else ''}"
    verb = "Resuming" if run.start.checkpoint_step else "Rehearsing" if run.spec.rehearsal else "Running"
    return f"{verb} {run.job.name} ({run.spec.algorithm.name}) on {devices}, into {short_path(run.store.location)}"


def _failure(run: LocalRun, verbose: bool) -> UserError:
    status = run.status
    logs = "" if verbose else f"\nThe logs are in {short_path(run.logs)}."
    kind = ManifestError if status.reason.endswith(("InvalidSpec", "NotFound")) else UserError
    return kind(printable(f"{run.job.name} failed ({status.reason}): {status.message}{logs}"), status.reason)
