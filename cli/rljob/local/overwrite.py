"""`--overwrite`: removes what an earlier run of the same job wrote, and nothing else."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack

from rljob.local.history import only_run_in
from rljob.local.order import Placed, home_of
from rljob.local.settings import SETTINGS
from rljob.local.status_files import EVENTS, STATUS
from rljob_api.errors import UserError
from rljob_api.manifest import Manifest
from rljob_api.plan import make_plan
from rljob_api.spec import RLJobSpec
from rljob_worker.output.record import RECORD, RESULTS, read_record
from rljob_worker.output.store import Store, local_path, usable

# A run is never refused for a folder of one of these names, so it may hold the user's files too.
_SHARED_FOLDERS = {
    "evaluation": r"step-[0-9]+\.jsonl",
    "profiles": r"step-[0-9]+\.json",
    "logs": r"(trainer|generation)-[0-9]+\.log",
    "tensorboard": r"events\.out\.tfevents\..*",
}


def remove_outputs(manifest: Manifest, jobs: Sequence[Placed]) -> None:
    """Of all these jobs, or if one is refused, of none."""
    with ExitStack() as stack:
        doomed: list[tuple[Store, list[str]]] = []
        for placed in jobs:
            with usable("--output", placed.output):
                if (store := Store(placed.output)).exists(RECORD):
                    stack.enter_context(only_run_in(home_of(placed)))
                    doomed.append((store, _written_by(placed, store)))
        for store, names in doomed:
            _refuse_inputs(manifest, jobs, store, names)
        for store, names in doomed:
            for name in names:
                store.remove(name)


def _written_by(placed: Placed, store: Store) -> list[str]:
    """The record comes last, so that a removal which was cut short can be done again."""
    record = read_record(store)
    if record is None or record.name != placed.job.name or not store.exists(SETTINGS):
        whose = f"{record.name if record else 'another job'}{'' if store.exists(SETTINGS) else ' in a cluster'}"
        raise UserError(
            f"--overwrite: {store.location} is the output of {whose}, and not of this run of {placed.job.name}. "
            "Choose another --output, or remove it yourself.",
            "OutputInUse",
        )
    shared = [
        f"{folder}/{name}"
        for folder, pattern in _SHARED_FOLDERS.items()
        for name in store.children(folder)
        if re.fullmatch(pattern, name)
    ]
    return [*RESULTS, *shared, EVENTS, STATUS, RECORD]


def _refuse_inputs(manifest: Manifest, jobs: Sequence[Placed], store: Store, names: list[str]) -> None:
    def whole(path: str) -> str:
        here = local_path(path) and os.path.realpath(manifest.folder / os.path.expanduser(path.removeprefix("file://")))
        return f"{(here or path).rstrip('/')}/"

    root = whole(str(store.local or store.location))
    for field, path in (found for placed in jobs for found in _inputs(placed.job.spec)):
        resumes = field == "spec.resumeFrom.path" and whole(path) == root
        if resumes or whole(path).startswith(tuple(f"{root}{name}/" for name in names)):
            message = f"--overwrite: it would remove {path}, which {field} reads. Choose another --output."
            raise UserError(message, "OutputInUse")


def _inputs(spec: RLJobSpec) -> Iterator[tuple[str, str]]:
    yield from ((f"{each.field}.path", each.model.path) for each in make_plan(spec).replicas if each.model.path)
    yield from (("spec.data", source.path) for source in (*spec.data.train, *spec.data.eval))
    if spec.resume_from:
        yield "spec.resumeFrom.path", spec.resume_from.path
