"""From a manifest and `--set PATH=A,B` to the jobs of a sweep."""

import graphlib
import hashlib
import itertools
import json
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rljob_api.errors import ManifestError
from rljob_api.manifest import Manifest, load_manifest
from rljob_api.overrides import apply_override, read_value, split_job
from rljob_api.plan import make_plan
from rljob_api.spec import RLJob
from rljob_api.spec.job import MAX_NAME_LENGTH, NAME_PATTERN
from rljob_api.validation import parse_job
from rljob_operator.jobs.differences import STAGE_LABEL, SWEEP_LABEL, SWEPT_ANNOTATION

MAX_RUNS = 256

# As in YAML, a quote opens a text only at the start of a value.
_TOKEN = re.compile(r"""(?:^|(?<=[\s\[{,:]))(?:"(?:\\.|[^"\\])*"|'(?:''|[^'])*')|.""", re.DOTALL)
_HASH_LENGTH = 6
_ROOM_FOR_VALUES = 12  # in a name, however long its stem


@dataclass(frozen=True)
class Axis:
    job: str | None  # None for every job
    path: str
    values: tuple[str, ...]  # as they were written


@dataclass(frozen=True)
class Sweep:
    name: str
    jobs: tuple[RLJob, ...]  # each after those that it starts from
    manifest: Manifest  # of those, and of the file's jobs that are not run

    @property
    def compared(self) -> list[RLJob]:
        """Without the jobs that all runs start from."""
        return [job for job in self.jobs if job.metadata.labels.get(SWEEP_LABEL) == self.name]

    @property
    def query(self) -> list[tuple[str, str]]:
        """Of the dashboard's comparison: the runs of a chain's last job."""
        stage = self.compared[-1].metadata.labels.get(STAGE_LABEL)
        return [("sweep", self.name), *([("stage", stage)] if stage else [])]


def split_values(text: str) -> list[str]:
    """At the commas that are outside of brackets, braces and quotes."""
    values, depth = [""], 0
    for token in _TOKEN.findall(text):
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        if token == "," and depth <= 0:
            values.append("")
        else:
            values[-1] += token
    return [value.strip() for value in values]


def sources_of(job: RLJob) -> list[str]:
    """The jobs that it starts from."""
    return list(dict.fromkeys(filter(None, (replica.model.from_job for replica in make_plan(job.spec).replicas))))


def make_sweep(file: Path, overrides: Sequence[str], name: str | None = None, only: str | None = None) -> Sweep:
    """A job of a chain is run once for each combination of the values that concern it or a job that it starts from."""
    # With each first value in place, since the file alone may lack a field that is required.
    first = load_manifest(file, [_with_first_value(override) for override in overrides], only)
    axes = _axes(overrides, [job.name for job in first.jobs], only)
    jobs = {job.name: job for job in first.chosen(only)}
    if len(jobs) < len(first.chosen(only)):
        raise ManifestError("metadata.name: two RLJobs in the file have the same name. Name them apart.")
    if name is not None and not (re.fullmatch(NAME_PATTERN, name) and len(name) <= MAX_NAME_LENGTH):
        raise ManifestError(f"--name: use up to {MAX_NAME_LENGTH} lower-case letters, digits and hyphens, as in lr-1.")
    sources = {key: [source for source in sources_of(job) if source in jobs] for key, job in jobs.items()}
    try:
        order = list(graphlib.TopologicalSorter(sources).static_order())
    except graphlib.CycleError as error:
        raise ManifestError(f"fromJob: these jobs wait for each other: {' -> '.join(error.args[1])}.") from None
    concerns: dict[str, list[Axis]] = {}
    for key in order:
        inherited = [axis for source in sources[key] for axis in concerns[source]]
        concerns[key] = [axis for axis in axes if axis.job in (None, key) or axis in inherited]
    if (count := sum(math.prod(len(axis.values) for axis in each) for each in concerns.values())) > MAX_RUNS:
        raise ManifestError(f"--set: these values make {count} runs, and a sweep has at most {MAX_RUNS}. Give fewer.")
    stems = {key: (f"{name}-{key}" if len(jobs) > 1 else name) if name else key for key in jobs}
    grid = _Grid(name or f"{order[-1][: MAX_NAME_LENGTH - 6].rstrip('-')}-sweep", stems, concerns)
    made = tuple(variant for key in order for variant in grid.variants(jobs[key], sources[key]))
    if len({job.name for job in made}) < len(made):
        raise ManifestError("--name: two runs would get the same name. Choose another name for the sweep.")
    _refuse_shared_push(made)
    others = tuple(job for job in first.jobs if job.name not in jobs)
    return Sweep(grid.name, made, replace(first, jobs=(*others, *made)))


def _refuse_shared_push(jobs: Sequence[RLJob]) -> None:
    pushes = (job.spec.export.push for job in jobs if not job.spec.rehearsal)
    for (repository, _), count in Counter((push.repository, push.branch or "main") for push in pushes if push).items():
        if count > 1:
            raise ManifestError(
                f"spec.export.push: {count} runs would replace each other's model in {repository}. "
                "Add --set export.push=null, and push the run that you choose with `rljob export --push`."
            )


def _with_first_value(override: str) -> str:
    path, equals, text = override.partition("=")
    return path + equals + split_values(text)[0]


def _axes(overrides: Sequence[str], names: list[str], only: str | None) -> list[Axis]:
    axes: list[Axis] = []
    for override in overrides:
        job, setting = split_job(override, names)
        path, _, text = setting.partition("=")
        path, values = path.removeprefix("spec."), split_values(text)
        for axis in axes:
            overlap = f"{axis.path}.".startswith((f"{path}.", f"{path}[")) or path.startswith(
                (f"{axis.path}.", f"{axis.path}[")
            )
            if overlap and (job == axis.job or None in (job, axis.job)):
                raise ManifestError(f"--set {override}: {axis.path} is swept already. Put this into its values.")
        if len(values) == 1:
            continue
        if "" in values:
            raise ManifestError(f"--set {override}: one of the values is empty. For an unset field, write null.")
        if len({json.dumps(read_value(value), sort_keys=True) for value in values}) < len(values):
            raise ManifestError(f"--set {override}: two of the values are the same. Keep one of them.")
        if path.startswith("metadata"):
            raise ManifestError(f"--set {override}: only fields of the spec can be swept. Give one value.")
        if only and job not in (None, only):
            raise ManifestError(f"--set {override}: only {only} is run. Remove this, or --job.")
        axes.append(Axis(job, path, tuple(values)))
    if not axes:
        raise ManifestError("--set: a sweep needs a field with several values, as in --set seed=1,2,3.")
    return axes


@dataclass(frozen=True)
class _Grid:
    name: str
    stems: dict[str, str]
    concerns: dict[str, list[Axis]]

    def variants(self, job: RLJob, sources: list[str]) -> Iterator[RLJob]:
        axes = self.concerns[job.name]
        if not axes:
            yield job if job.metadata.name else parse_job(_named(job.as_written(), job.name))
            return
        for values in itertools.product(*(axis.values for axis in axes)):
            chosen, document, hidden = dict(zip(axes, values, strict=True)), job.as_written(), {}
            for axis, value in chosen.items():
                if axis.job in (None, job.name):
                    document = apply_override(document, f"{axis.path}={value}")
                if axis.job not in (None, job.name) or re.match(r"(env|files)\b", axis.path):
                    hidden[f"{axis.job}:{axis.path}" if axis.job else axis.path] = read_value(value)
            document["spec"] = _from_jobs(document["spec"], {key: self._name(key, chosen) for key in sources})
            document = _named(document, self._name(job.name, chosen))
            document["metadata"]["labels"] = job.metadata.labels | {SWEEP_LABEL: self.name}
            if sum(map(bool, self.concerns.values())) > 1:
                document["metadata"]["labels"][STAGE_LABEL] = job.name
            if hidden:
                document["metadata"]["annotations"] = job.metadata.annotations | {SWEPT_ANNOTATION: json.dumps(hidden)}
            try:
                yield parse_job(document)
            except ManifestError as error:
                which = " ".join(f"{axis.path}={value}" for axis, value in chosen.items())
                raise ManifestError("\n".join(f"with {which}: {line}" for line in str(error).splitlines())) from None

    def _name(self, job: str, chosen: dict[Axis, str]) -> str:
        """It follows from the run's own values, so that the same command, also with more values, finds it again."""
        axes = sorted(self.concerns[job], key=lambda axis: (axis.path, axis.job or ""))
        if not axes:
            return job
        values = [read_value(chosen[axis]) for axis in axes]
        identity = json.dumps([self.name, job, [(axis.job, axis.path) for axis in axes], values], sort_keys=True)
        words = "-".join(re.findall(r"[a-z0-9]+", json.dumps(values).lower()))
        room = MAX_NAME_LENGTH - _HASH_LENGTH - 1
        stem = self.stems[job][: room - 1 - min(len(words), _ROOM_FOR_VALUES)].rstrip("-")
        return f"{f'{stem}-{words}'[:room].rstrip('-')}-{hashlib.sha256(identity.encode()).hexdigest()[:_HASH_LENGTH]}"


def _named(document: dict[str, Any], name: str) -> dict[str, Any]:
    metadata = {key: value for key, value in document["metadata"].items() if key != "generateName"}
    return document | {"metadata": metadata | {"name": name}}


def _from_jobs(value: Any, names: dict[str, str]) -> Any:
    if isinstance(value, list):
        return [_from_jobs(item, names) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: names.get(item, item) if key == "fromJob" and isinstance(item, str) else _from_jobs(item, names)
        for key, item in value.items()
    }
