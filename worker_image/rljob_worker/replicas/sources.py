"""From a model's place in the manifest (a hub name, a folder, a URI or another job) to a local folder."""

import hashlib
import os
from fnmatch import fnmatch
from pathlib import Path

from rljob_api.errors import UserError
from rljob_api.plan import make_plan
from rljob_api.protocol import Assignment
from rljob_api.spec import RLJobSpec
from rljob_api.spec.models import ModelSource
from rljob_worker.engines.rehearsal import write_stand_in
from rljob_worker.output.folder import OutputFolder
from rljob_worker.output.record import MODEL, Result, read_record, result_of
from rljob_worker.output.store import Store, usable
from rljob_worker.replicas.passing import pass_on
from rljob_worker.replicas.processor_args import with_processor_args
from rljob_worker.runtime.downloads import downloading
from rljob_worker.runtime.hub import from_hub, is_on_hub
from rljob_worker.runtime.ranks import Ranks
from rljob_worker.runtime.reporting import Reporter
from rljob_worker.weights.files import ADAPTER_CONFIG, CONFIG

_DESCRIPTION = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py"]  # config, tokenizer and code
_WEIGHTS = ["model*.safetensors", "pytorch_model*.bin"]  # in order of preference


class ModelSources:
    def __init__(
        self, assignment: Assignment, spec: RLJobSpec, output: OutputFolder, ranks: Ranks, reporter: Reporter
    ) -> None:
        self._assignment, self._spec, self._output = assignment, spec, output
        self._ranks, self._reporter = ranks, reporter
        self._fetched: dict[object, Path] = {}
        self._results: dict[str, Result | None] = {}

    def fetch(self, source: ModelSource, field: str, weights: bool) -> Path:
        """A collective. Without `weights`, the folder may hold only the config and the tokenizer."""
        weights = weights and not self._spec.rehearsal
        key = (_identity(source), weights)
        if key not in self._fetched:
            self._fetched[key] = self._fetch_once_a_pod(source, field, weights)
        return self._fetched[key]

    def address(self, source: ModelSource) -> tuple[str, str | None]:
        """On the first rank, for a model that has been fetched: where others find it, and its commit on the hub."""
        if is_on_hub(source):
            return str(source.path), self._pin(source, "")
        store = self._model_of_job(source.from_job, "") if source.from_job else Store(str(source.path))
        return os.path.realpath(store.local) if store.local else store.location, None

    def _fetch_once_a_pod(self, source: ModelSource, field: str, weights: bool) -> Path:
        ranks, folder = self._ranks, None
        if (name := source.from_job) and name not in self._results:
            self._results[name] = ranks.broadcast(self._pin_result(name, field) if ranks.is_first else None)
        if is_on_hub(source):
            self._reporter.progress(f"looking up {source.path}")
            commit = ranks.broadcast(self._pin(source, field) if ranks.is_first else None)
            pinned = source.model_copy(update={"revision": commit})
            with downloading(f"fetching {source.path}", ranks, self._reporter):
                folder = _from_hub(pinned, field, weights) if ranks.is_first else None
            folder = pass_on(folder, self._scratch_folder(str(source.path)), ranks, self._reporter)
        with downloading(f"fetching {source.path or source.from_job}", ranks, self._reporter):
            if ranks.local_rank == 0:
                folder = folder or self._locate(source, field, weights)
                _check(folder, source, field, weights)
                folder = self._stand_in(folder, source, field) if self._spec.rehearsal else folder
                folder = self._with_processor_args(folder, source, weights)
        folder = ranks.all_gather(folder)[ranks.rank - ranks.local_rank]
        assert folder
        return folder

    def _locate(self, source: ModelSource, field: str, weights: bool) -> Path:
        with usable(f"{field}.{'fromJob' if source.from_job else 'path'}", str(source.from_job or source.path)):
            store = self._model_of_job(source.from_job, field) if source.from_job else Store(str(source.path))
            return store.local or _download(store, self._scratch_folder(store.location), weights)

    def _model_of_job(self, name: str, field: str) -> Store:
        if name not in self._assignment.job_outputs:
            raise UserError(f"{field}.fromJob: the output of {name} is not known. Run that job first.", "ModelNotFound")
        output = Store(self._assignment.job_outputs[name])
        if (record := read_record(output)) and record.rehearsal and not self._spec.rehearsal:
            message = f"{field}.fromJob: {name} was a rehearsal, so its model is a tiny random one. Run it in earnest."
            raise UserError(message, "ModelNotFound")
        result = self._results.get(name)
        return result.folder_in(output) if result else output.within(MODEL)

    def _pin_result(self, name: str, field: str) -> Result | None:
        """The one that the other job had when this one first asked. That job may have been extended since."""
        if name not in self._assignment.job_outputs:
            return None
        with usable(f"{field}.fromJob", name):
            output = Store(self._assignment.job_outputs[name])
            now = result_of(output, record) if (record := read_record(output)) else None
        if now is None:
            return None
        pinned = {name: now.step} | self._output.record.job_results
        self._output.update_record(job_results=pinned)
        if (step := pinned[name]) != now.step:
            self._reporter.warn(
                f"{field}.fromJob: this job began with the result of {name} at step {step}, not its last."
            )
        return Result(step=step, model_step=step)

    def _stand_in(self, folder: Path, source: ModelSource, field: str) -> Path:
        spec, plan = self._spec, make_plan(self._spec)
        layouts = [replica.layout for replica in plan.replicas if _identity(replica.model) == _identity(source)]
        generation = plan.generation if _identity(source) == _identity(spec.models.actor) else None
        target = self._scratch_folder(f"stand-in for {_identity(source)}")
        return write_stand_in(folder, target, field, layouts, spec.seed, source.trust_remote_code, generation)

    def _with_processor_args(self, folder: Path, source: ModelSource, weights: bool) -> Path:
        arguments, models = self._spec.data.processor_args, self._spec.models
        if not arguments or _identity(source) not in map(_identity, (models.actor, models.resolved("reference"))):
            return folder
        view = self._scratch_folder(f"view of {_identity(source)}, {weights}") / folder.name
        return with_processor_args(folder, view, arguments, source.trust_remote_code)

    def _scratch_folder(self, key: str) -> Path:
        return Path(self._assignment.scratch, "models", hashlib.sha256(key.encode()).hexdigest()[:16])

    def _pin(self, source: ModelSource, field: str) -> str:
        """The commit that the revision meant when the job first asked, or the job whose checkpoint it goes on from."""
        key, pinned = f"{source.path}@{source.revision or 'main'}", self._output.record.revisions
        if key not in pinned:
            commit = self._inherited_revisions().get(key) or from_hub(source, field, [CONFIG]).name
            self._output.update_record(revisions={**pinned, key: commit})
        return self._output.record.revisions[key]

    def _inherited_revisions(self) -> dict[str, str]:
        if not (choice := self._spec.resume_from):
            return {}
        with usable("spec.resumeFrom.path", choice.path):
            record = read_record(Store(choice.path))
        return record.revisions if record else {}


def _identity(source: ModelSource) -> tuple[str | None, ...]:
    return source.path, source.revision, source.from_job


def _from_hub(source: ModelSource, field: str, weights: bool) -> Path:
    folder = from_hub(source, field, _DESCRIPTION)
    for pattern in _WEIGHTS if weights else ():
        if any(from_hub(source, field, [pattern]).glob(pattern)):
            break
    return folder


def _download(store: Store, folder: Path, weights: bool) -> Path:
    patterns = _DESCRIPTION + (_WEIGHTS if weights else [])
    for name in store.children():
        if any(fnmatch(name, pattern) for pattern in patterns) and not (folder / name).exists():
            Store(str(folder)).copy_from(store, name)
    return folder


def _check(folder: Path, source: ModelSource, field: str, weights: bool) -> None:
    where = f"{field}.fromJob: the output of {source.from_job}" if source.from_job else f"{field}.path: {source.path}"
    if not folder.is_dir():
        problem = "has no model there. Name a hub model, a folder that holds one, or a job that trains one."
    elif (folder / ADAPTER_CONFIG).is_file() and not (folder / CONFIG).is_file():
        problem = "holds only adapters. Merge them with `rljob export --merge-lora`, and name that folder as path."
    elif not (folder / CONFIG).is_file():
        problem = f"has no {CONFIG}. Name the folder that `save_pretrained` wrote, or a job's {MODEL}/."
    elif weights and not any(any(folder.glob(pattern)) for pattern in _WEIGHTS):
        problem = "has no weights as safetensors or pytorch_model.bin. Add them, or set randomWeights."
    else:
        return
    raise UserError(f"{where} {problem}", "ModelNotFound")
