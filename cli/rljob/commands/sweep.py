"""`rljob sweep` and `rljob compare`."""

import shlex
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

import rljob
from rljob.commands.dashboard import folder_source
from rljob.commands.options import Context, Include, Kubeconfig, ManifestFile, Namespace, OneJob, Overwrite
from rljob.commands.run import require_the_worker
from rljob_api.errors import ManifestError, UserError

_PARALLEL_HERE, _PARALLEL_IN_CLUSTER = 2, 4
_SET_HELP = "A field and its values, as in seed=1,2,3. With one value, it is set in every run. Repeatable."
_PARALLEL_HELP = f"Runs at a time.  [default: {_PARALLEL_HERE} here, {_PARALLEL_IN_CLUSTER} in a cluster]"
_OUTPUT_HELP = "What holds a folder for each run.  [default: outputs/NAME]"

InCluster = Annotated[bool, typer.Option("--cluster", help="In the cluster. -n, --context and --kubeconfig imply it.")]
Metric = Annotated[
    str | None, typer.Option(metavar="NAME", help="What the table is sorted by.  [default: the evaluation's score]")
]


def sweep(
    file: ManifestFile,
    overrides: Annotated[list[str] | None, typer.Option("--set", metavar="PATH=A,B", help=_SET_HELP)] = None,
    name: Annotated[str | None, typer.Option("--name", help="The sweep's name.  [default: JOB-sweep]")] = None,
    job: OneJob = None,
    parallel: Annotated[int | None, typer.Option(min=1, metavar="N", help=_PARALLEL_HELP)] = None,
    metric: Metric = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only check the runs and list them.")] = False,
    output: Annotated[str | None, typer.Option("--output", "-o", metavar="DIR", help=_OUTPUT_HELP)] = None,
    overwrite: Overwrite = False,
    cluster: InCluster = False,
    include: Include = None,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Run a job for each combination of values, a few at a time, and compare them. The same command resumes."""
    from rljob.sweeps.grid import make_sweep

    flags = _cluster_flags(namespace, context, kubeconfig)
    cluster = cluster or bool(flags)
    if cluster and (output or overwrite):
        fix = "Set storage for where a job writes, and choose another --name to train again."
        raise ManifestError(f"--output and --overwrite are for a sweep on this machine. {fix}")
    made = make_sweep(file, overrides or (), name, job)
    if cluster:
        from rljob.commands.cluster import tell_of_uploads
        from rljob.sweeps.cluster import sweep_in_cluster

        tell_of_uploads()
        client = rljob.Client(namespace, context, kubeconfig)
        sweep_in_cluster(made, client, flags, parallel or _PARALLEL_IN_CLUSTER, include or (), metric, dry_run)
    else:
        require_the_worker()
        from rljob.sweeps.here import sweep_here

        sweep_here(made, output, parallel or _PARALLEL_HERE, overwrite, metric, dry_run=dry_run)


def compare(
    runs: Annotated[
        list[str] | None,
        typer.Argument(metavar="[RUN]...", help="Output folders, or folders of them. In a cluster: jobs' names."),
    ] = None,
    sweep: Annotated[str | None, typer.Option("--sweep", metavar="NAME", help="The runs of this sweep.")] = None,
    metric: Metric = None,
    cluster: InCluster = False,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Print a table of runs: the settings in which they differ, and how each ended."""
    from rljob.sweeps.table import Row, best_first, comparison, link_to
    from rljob_operator.jobs.differences import SWEEP_LABEL, sweep_of

    flags = _cluster_flags(namespace, context, kubeconfig)
    if in_cluster := cluster or bool(flags):
        client = rljob.Client(namespace, context, kubeconfig)
        named = map(client.get, dict.fromkeys(runs)) if runs else client.jobs(sweep and f"{SWEEP_LABEL}={sweep}")
        source, jobs, place = client.source, [job.manifest for job in named], client.namespace
    else:
        flags = runs or ["outputs"]
        source, place = folder_source(list(map(Path, flags))), ", ".join(flags)
        jobs = [job for job, _ in source.jobs([])[0]]
    if not (jobs := [job for job in jobs if sweep in (None, sweep_of(job))]):
        fix = "See `rljob list`." if in_cluster else "Name output folders, or add --cluster."
        raise UserError(f"There are no runs{f' of the sweep {sweep}' if sweep else ''} in {place}. {fix}")
    keys = ["{namespace}/{name}".format_map(job["metadata"]) for job in jobs]
    names = Counter(job["metadata"]["name"] for job in jobs)
    rows = [
        Row.found(job, source, key if names[job["metadata"]["name"]] > 1 else None)
        for key, job in zip(keys, jobs, strict=True)
    ]
    # The dashboard draws the first eight.
    key_of = {row.name: key for row, key in zip(rows, keys, strict=True)}
    query = [("job", key_of[row.name]) for row in best_first(rows, metric)]
    if sweep and not (in_cluster and runs):
        query = [("sweep", sweep), *([("namespace", place)] if in_cluster else [])]
    print(f"{comparison(rows, metric)}\n\n{link_to(shlex.join(flags), query)}")


def _cluster_flags(namespace: str | None, context: str | None, kubeconfig: str | None) -> list[str]:
    given = {"-n": namespace, "--context": context, "--kubeconfig": kubeconfig}
    return [word for flag, value in given.items() if value for word in (flag, value)]
