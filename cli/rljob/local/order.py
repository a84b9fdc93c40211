"""The order of a file's jobs, and the output folder of each."""

import graphlib
from dataclasses import dataclass, replace
from pathlib import Path

from rljob_api.errors import ManifestError
from rljob_api.manifest import Manifest
from rljob_api.plan import make_plan
from rljob_api.spec import RLJob
from rljob_worker.output.record import MODEL, read_record
from rljob_worker.output.store import Store, local_path, usable

DEFAULT_OUTPUTS = "outputs"


@dataclass(frozen=True)
class Placed:
    job: RLJob
    output: str
    job_outputs: dict[str, str]  # of the jobs that it starts from
    followers: list[str]  # the output folders of the file's jobs that start from it, also through others


def home_of(placed: Placed) -> Path:
    """The folder of its lock, its status and its logs, which is on this machine even if its output is not."""
    return local_path(placed.output) or Path(DEFAULT_OUTPUTS, placed.job.name).absolute()


def place_one(manifest: Manifest, job: RLJob, output: str | None) -> Placed:
    """In the folder that it has when the whole file is run. The jobs that it starts from must have finished."""
    if output and len(manifest.jobs) > 1:
        output = f"{output.rstrip('/')}/{_folder_name(job.name, job)}"
    return place_jobs(replace(manifest, jobs=(job,)), output)[0]


def place_jobs(manifest: Manifest, output: str | None) -> list[Placed]:
    """Each job comes after those it starts from. `output` is a lone job's folder, or holds one for each of several."""
    jobs = {job.name: job for job in manifest.jobs}
    if len(jobs) < len(manifest.jobs):
        raise ManifestError("metadata.name: two RLJobs in the file have the same name. Name them apart.")
    given = output or DEFAULT_OUTPUTS
    given = str(local_path(given) or given.rstrip("/"))
    if output and len(jobs) == 1:
        beside, folders = given.rpartition("/")[0], dict.fromkeys(jobs, given)
    else:
        beside, folders = given, {name: f"{given}/{_folder_name(name, job)}" for name, job in jobs.items()}
    needs = {name: _needs(job) for name, job in jobs.items()}
    try:
        order = list(graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError as error:
        circle = " -> ".join(error.args[1])
        raise ManifestError(f"fromJob: these jobs wait for each other: {circle}. Give one of them a path.") from None

    def outputs_for(job: RLJob) -> dict[str, str]:
        return {
            name: folders.get(name) or _earlier(name, field, job, beside) for name, field in needs[job.name].items()
        }

    def followers_of(first: str) -> list[str]:
        chain = [first]
        for name in order:
            chain += [name] if needs.get(name, {}).keys() & chain else []
        return [folders[name] for name in chain[1:]]

    return [
        Placed(jobs[name], folders[name], outputs_for(jobs[name]), followers_of(name)) for name in order if name in jobs
    ]


def _folder_name(name: str, job: RLJob) -> str:
    return f"{name}-rehearsal" if job.spec.rehearsal else name


def _needs(job: RLJob) -> dict[str, str]:
    """The jobs that it starts from, each with the first field that names it."""
    replicas = reversed(make_plan(job.spec).replicas)
    return {replica.model.from_job: replica.field for replica in replicas if replica.model.from_job}


def _earlier(name: str, field: str, job: RLJob, beside: str) -> str:
    for parent in (beside, local_path(DEFAULT_OUTPUTS)):
        for folder in (name, _folder_name(name, job)):
            with usable(f"{field}.fromJob", f"{parent}/{folder}"):
                store = Store(f"{parent}/{folder}")
                if (record := read_record(store)) and record.finished and store.exists(MODEL):
                    return store.location
    raise ManifestError(
        f"{field}.fromJob: {name} is not among the jobs that are run, and {beside}/{name} holds no finished run of it. "
        "Run that job first, or give its model's folder as path."
    )
