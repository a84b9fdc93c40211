"""The table that compares runs: the settings in which they differ, and how each ended."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import Self
from urllib.parse import urlencode

from pydantic import ValidationError

from rljob.commands.dashboard import DEFAULT_URL
from rljob.terminal import headline_names, printable, table
from rljob_api.errors import UserError, suggest
from rljob_api.lifecycle.edits import UNUSED_EDIT
from rljob_api.spec import RLJob
from rljob_api.spec.checkpoint import CheckpointSpec
from rljob_api.status import Edit, Phase
from rljob_api.steering import EPOCHS, STEPS
from rljob_operator.jobs.differences import differences, stage_of, sweep_of
from rljob_operator.jobs.history import Json
from rljob_operator.jobs.source import Source
from rljob_operator.jobs.summary import summarize
from rljob_operator.kube.errors import ApiError

_RANKED_BY = ("eval/reward", "eval/teacher_kl", "eval/loss", "reward", "teacher_kl", "loss")
_LOWER_IS_BETTER = re.compile(r"(.*[/_])?(loss|kl|error|seconds)")
_BEST = "best:"
_MAX_CELL_LENGTH = 60


@dataclass(frozen=True)
class Row:
    name: str
    job: Json
    metrics: dict[str, float]  # the last value of each, and the best of the one that its model was chosen by

    @classmethod
    def found(cls, job: Json, source: Source, name: str | None = None) -> Self:
        figures = {}
        with suppress(ApiError):  # the status alone has the last step's
            figures = source.history(job)["curves"]["figures"]
        metrics = {name: each["last"] for name, each in figures.items()}
        newest = job.get("status", {}).get("progress", {}).get("metrics", {})
        metrics |= {name: value for name, value in newest.items() if isinstance(value, int | float) and name != "step"}
        if (kept := _checkpoint_of(job)).keep_best in figures:
            metrics[f"{_BEST}{kept.keep_best}"] = figures[kept.keep_best]["high" if kept.higher_is_better else "low"]
        return cls(name or job["metadata"]["name"], job, metrics)

    @classmethod
    def of(cls, wanted: RLJob, found: Json | None, source: Source, error: UserError | None) -> Self:
        """What a refused run's folder holds is some other run's, and is not shown."""
        if found and not error:
            return cls.found(found, source)
        job = wanted.as_written()
        job["metadata"]["namespace"] = ""
        status = {"phase": Phase.FAILED, "reason": error.reason if error else "", "message": str(error or "")}
        return cls(wanted.name, job | {"status": status}, {})


def comparison(rows: Sequence[Row], metric: str | None) -> str:
    """A table, or for a sweep of a chain, one for each of its jobs."""
    stages = dict.fromkeys(stage_of(row.job) for row in rows)
    return "\n\n".join(_ranking([row for row in rows if stage_of(row.job) == stage], metric) for stage in stages)


def best_first(rows: Sequence[Row], metric: str | None) -> list[Row]:
    """Failed runs come last."""
    metric = _ranked_by(rows, metric)
    higher = {f"{_BEST}{kept.keep_best}": kept.higher_is_better for kept in (_checkpoint_of(row.job) for row in rows)}
    sign = -1 if higher.get(metric, not _LOWER_IS_BETTER.fullmatch(metric)) else 1
    return sorted(
        rows,
        key=lambda row: (
            row.job.get("status", {}).get("phase") == Phase.FAILED,
            metric not in row.metrics,
            sign * row.metrics.get(metric, 0),
        ),
    )


def _ranked_by(rows: Sequence[Row], wanted: str | None) -> str:
    """A run that has stopped for lack of progress ends below the step that its model is of, so the best comes first."""
    logged = dict.fromkeys(name for row in rows for name in row.metrics)
    scored = [row for row in rows if row.metrics]
    kept = [name for name in logged if name.startswith(_BEST) and all(name in row.metrics for row in scored)]
    return next((name for name in (wanted, *kept, *_RANKED_BY) if name and name in logged), "")


def _checkpoint_of(job: Json) -> CheckpointSpec:
    try:
        return CheckpointSpec.model_validate(job.get("spec", {}).get("checkpoint") or {})
    except ValidationError:
        return CheckpointSpec()  # the job's status says why


def _ranking(rows: Sequence[Row], metric: str | None) -> str:
    """With the causes of failures below, and the settings that a run had for only some of its steps."""
    logged = dict.fromkeys(name for row in rows for name in row.metrics)
    notes = []
    if metric and metric not in logged:
        notes = [f"warning: --metric: no run has logged `{metric}`. {suggest(metric, logged)}"]
    kept = [name for name in logged if name.startswith(_BEST)]
    columns = list(dict.fromkeys(filter(None, [_ranked_by(rows, metric), *kept, *headline_names(logged)])))
    settings_of = dict(zip((row.name for row in rows), differences([row.job for row in rows]), strict=True))
    entries = [(row, summarize(row.job, {}), settings_of[row.name]) for row in best_first(rows, metric)]
    varied = list(dict.fromkeys(name for *_, settings in entries for name in settings))
    lines = [["NAME", *varied, "PHASE", "STEP", *columns]]
    for row, summary, settings in entries:
        values = (f"{row.metrics[name]:.4g}" if name in row.metrics else "-" for name in columns)
        steps = f"{summary['step']}/{summary['totalSteps'] or '?'}"
        lines.append([row.name, *(_cell(settings.get(name, "?")) for name in varied), summary["state"], steps, *values])
        if summary["troubled"] or UNUSED_EDIT in summary["message"]:
            notes.append(f"{row.name}: {summary['reason']}: {summary['message']}")
        edits = map(Edit.model_validate, row.job.get("status", {}).get("edits", ()))
        notes += [f"{row.name}: from step {edit.step}, {edit}" for edit in edits if edit.field not in (STEPS, EPOCHS)]
    text = "\n".join(table([list(map(printable, line)) for line in lines]))
    return "\n\n".join(filter(None, [text, printable("\n".join(notes))]))


def link_to(arguments: str, query: Sequence[tuple[str, str]]) -> str:
    command = " ".join(filter(None, ["rljob dashboard", arguments]))
    return printable(f"To compare their curves, run `{command}` and open\n{DEFAULT_URL}#/compare?{urlencode(query)}")


def finish(rows: Sequence[Row], metric: str | None, link: str) -> None:
    """Raises if a run has failed."""
    print(f"\n{comparison(rows, metric)}\n\n{link}", flush=True)
    if failed := sum(row.job.get("status", {}).get("phase") != Phase.SUCCEEDED for row in rows):
        raise UserError(f"{failed} of the {len(rows)} runs failed.")


def listing(jobs: Sequence[RLJob]) -> str:
    """Of jobs that have yet to run."""
    tables = []
    for _, group in groupby((job.as_written() for job in jobs), lambda job: (sweep_of(job), stage_of(job))):
        settings = differences(runs := list(group))
        lines = [[job["metadata"]["name"], *map(_cell, own.values())] for job, own in zip(runs, settings, strict=True)]
        tables.append("\n".join(table([["NAME", *settings[0]], *lines])))
    return printable("\n\n".join(tables))


def _cell(text: str) -> str:
    """The end of a long path is what tells it from another."""
    text = " ".join(text.split())
    return text if len(text) <= _MAX_CELL_LENGTH else f"{text[:20]}...{text[23 - _MAX_CELL_LENGTH :]}"
