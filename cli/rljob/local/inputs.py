"""Whether the models, data and code that made a finished run are still the same. No torch here."""

import json
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from rljob.image_checks import has_blind_actor
from rljob.local.order import Placed
from rljob.local.surroundings import working_directory
from rljob_api.errors import UserError
from rljob_api.manifest import Manifest
from rljob_api.plan import Replica, make_plan
from rljob_api.spec import RLJobSpec
from rljob_worker.checkpoints.catalog import list_checkpoints
from rljob_worker.output.inputs import Inputs, differing, listed
from rljob_worker.output.lines import METRICS
from rljob_worker.output.record import MODEL, JobRecord, read_record
from rljob_worker.output.store import Store, usable
from rljob_worker.runtime.hub import is_on_hub
from rljob_worker.training.provenance.code import code_identity
from rljob_worker.training.provenance.models import ModelFiles
from rljob_worker.weights.inventory import INVENTORY_FILE, Inventory


@dataclass
class Comparison:
    replaced: list[str] = field(default_factory=list)  # weights and rows: the results are those of another job
    edited: list[str] = field(default_factory=list)  # code and a model's small files, which may have been mended
    unchecked: list[str] = field(default_factory=list)

    def warnings(self, also_edited: list[str]) -> tuple[str, ...]:
        edited = list(dict.fromkeys(self.edited + also_edited))
        earlier = [f"These results were made with earlier versions of: {listed(edited)}."] if edited else []
        return (*earlier, *self.unchecked)

    @contextmanager
    def checking(self, what: str, place: str) -> Iterator[None]:
        """Results stay readable while an input is out of reach."""
        try:
            with usable(what, place):
                yield
        except (UserError, OSError, ValueError, KeyError) as error:
            self.unchecked.append(f"{what} may have changed, and could not be checked: {error}")


def compare_inputs(record: JobRecord, manifest: Manifest, placed: Placed) -> Comparison:
    found, spec, then = Comparison(), placed.job.spec, record.made_from
    if then is None:
        found.unchecked.append("The release that ran it did not record its models, data and code, which may differ.")
        return found
    blind = has_blind_actor(manifest, placed.job)
    with working_directory(manifest, placed.job) as directory, chdir(directory):
        _compare_models(found, then, placed)
        _compare_data(found, then, spec, blind)
        found.edited += differing(then.code, code_identity(map(Path, then.code)))
        if spec.resume_from and record.resumed_from:
            with found.checking("spec.resumeFrom.path", spec.resume_from.path):
                other = read_record(Store(spec.resume_from.path))
                found.replaced += ["spec.resumeFrom"] if other and other.uid != record.resumed_from else []
                if not (spec.algorithm.trains or spec.resume_from.step):
                    found.replaced += _newer_checkpoint(Store(spec.resume_from.path), Store(placed.output))
    return found


def _newer_checkpoint(trained: Store, evaluated: Store) -> list[str]:
    """An eval job that names no step asks for the newest."""
    newest = max((each.step for each in list_checkpoints(trained) if each.is_committed(trained)), default=0)
    scored = json.loads(evaluated.read(METRICS) or b"{}").get("checkpoint_step", newest)
    return [f"spec.resumeFrom (now at step {newest}, and step {scored:.0f} was scored)"] if newest > scored else []


def retrained_since_unrecorded(record: JobRecord, placed: Placed) -> list[str]:
    """A run with no record of its inputs is of release 0.1.0, and so is older than any run that has one."""
    if record.made_from:
        return []
    records = {name: read_record(Store(folder)) for name, folder in placed.job_outputs.items()}
    return [f"the model of {name}" for name, other in records.items() if other and other.made_from]


def _compare_models(found: Comparison, then: Inputs, placed: Placed) -> None:
    checksum = cache(_checksum)
    replicas: dict[str, Replica] = {replica.field: replica for replica in make_plan(placed.job.spec).replicas}
    for name, replica in replicas.items():
        source = replica.model
        if is_on_hub(source):
            continue  # the run pinned its commit
        place = f"{placed.job_outputs[source.from_job]}/{MODEL}" if source.from_job else str(source.path)
        with found.checking(name, place):
            files = ModelFiles.find(replica, Store(place))
            if not files.others:
                raise FileNotFoundError("it holds no model")
            checksums = {file: checksum(place, file) for file in (*files.weights, *files.others)}
            if files.weights_identity(checksums, placed.job.spec.seed) != then.weights.get(name):
                found.replaced.append(f"{name} ({f'the model of {source.from_job}' if source.from_job else place})")
            own = {key: value for key, value in then.model_files.items() if key.startswith(f"{name}: ")}
            found.edited += differing(own, files.others_identity(checksums))


def _checksum(place: str, name: str) -> str:
    store = Store(place)
    # In object storage, a job's own list spares downloading its model.
    if store.local is None and (content := store.read(INVENTORY_FILE)):
        return Inventory.model_validate_json(content).files[name].xxh3_128
    return store.describe(name).xxh3_128


def _compare_data(found: Comparison, then: Inputs, spec: RLJobSpec, blind: bool) -> None:
    from rljob_worker.training.provenance.rows import fingerprint_of, sources_by_field

    for name, sources in sources_by_field(spec).items():
        with found.checking(name, ""):
            if fingerprint_of(spec, sources, then.row_counts[name], blind) != then.data[name]:
                found.replaced.append(name)
