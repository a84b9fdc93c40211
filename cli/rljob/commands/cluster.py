"""The commands for jobs in a cluster."""

import logging
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

import rljob
from rljob.commands.options import (
    Context,
    Include,
    JobName,
    Kubeconfig,
    ManifestFile,
    Namespace,
    NewName,
    Output,
    Overrides,
)


class Role(StrEnum):
    TRAINER = "trainer"
    GENERATION = "generation"


def submit(
    file: ManifestFile,
    name: NewName = None,
    overrides: Overrides = None,
    include: Include = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Watch the job until it has finished.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only ask the cluster whether it would take it.")] = False,
    output: Output = None,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Apply a manifest to the cluster, with the local files, packages and models that it names."""
    from rljob.client.client import read_manifest
    from rljob.job_view import follow_job, print_submitted

    manifest = read_manifest(file, name, overrides or ())
    tell_of_uploads()
    jobs = rljob.Client(namespace, context, kubeconfig).apply(manifest, dry_run, include or ())
    print_submitted(jobs, output, dry_run)
    for job in jobs if follow and not dry_run else ():
        follow_job(job, output)


def tell_of_uploads() -> None:
    log = logging.getLogger("rljob.client")
    log.handlers = [logging.StreamHandler()]
    log.setLevel(logging.INFO)


def list_jobs(
    everywhere: Annotated[bool, typer.Option("--all-namespaces", "-A", help="In every namespace.")] = False,
    selector: Annotated[str | None, typer.Option("--selector", "-l", help="Only jobs with these labels.")] = None,
    output: Output = None,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """List jobs, with their progress and why any is stuck or has failed."""
    from rljob.job_view import print_jobs

    client = rljob.Client(namespace, context, kubeconfig)
    jobs = client.jobs(selector, everywhere)
    if not jobs:
        print(f"No jobs in {'any namespace' if everywhere else client.namespace}.", file=sys.stderr)
    print_jobs(jobs, output, everywhere)


def watch(
    name: JobName,
    timeout: Annotated[float | None, typer.Option(min=0, metavar="SECONDS", help="Give up after this long.")] = None,
    output: Output = None,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Print a job's progress until it has finished. Exits with 0 only if it succeeded."""
    from rljob.job_view import follow_job

    follow_job(rljob.Client(namespace, context, kubeconfig).get(name), output, timeout)


def logs(
    name: JobName,
    role: Annotated[Role, typer.Option(help="Which kind of pod.")] = Role.TRAINER,
    index: Annotated[int, typer.Option(min=0, help="Which pod of that kind.")] = 0,
    previous: Annotated[bool, typer.Option("--previous", "-p", help="The pod that failed before this one.")] = False,
    tail: Annotated[int | None, typer.Option(min=0, metavar="LINES", help="Only the last lines.")] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on printing until the pod ends.")] = False,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Print the log of one of a job's pods."""
    from rljob.terminal import printable

    job = rljob.Client(namespace, context, kubeconfig).get(name)
    for line in job.logs("trainer" if role is Role.TRAINER else "generation", index, previous, tail, follow):
        print(printable(line.expandtabs()), flush=follow)


def suspend(name: JobName, namespace: Namespace = None, context: Context = None, kubeconfig: Kubeconfig = None) -> None:
    """Have a job checkpoint and give up its pods."""
    rljob.Client(namespace, context, kubeconfig).get(name).suspend()
    print(f"{name} is checkpointing and stopping. `rljob resume {name}` goes on from there.")


def resume(name: JobName, namespace: Namespace = None, context: Context = None, kubeconfig: Kubeconfig = None) -> None:
    """Let a suspended job go on from its checkpoint."""
    rljob.Client(namespace, context, kubeconfig).get(name).resume()
    print(f"{name} is resuming.")


def download(
    name: JobName,
    folder: Annotated[Path | None, typer.Argument(metavar="[FOLDER]", help="A new folder. Left out: NAME.")] = None,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Copy a finished job's model to this machine."""
    print(rljob.Client(namespace, context, kubeconfig).get(name).download(folder or name))
