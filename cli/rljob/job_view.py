"""Jobs in a cluster, as the commands print them."""

import json
import sys
import time
from collections.abc import Sequence
from typing import Any

import yaml

from rljob.client import Job
from rljob.commands.options import Format
from rljob.terminal import headline, printable, table
from rljob_api.errors import UserError
from rljob_api.spec.job import GROUP, KIND
from rljob_api.status import Phase, parse_time
from rljob_operator.jobs.standing import blamed_worker

_MAX_CAUSE_LENGTH = 100
_UNITS = (("d", 86400), ("h", 3600), ("m", 60), ("s", 1))


def print_jobs(jobs: Sequence[Job], output: Format | None, with_namespace: bool) -> None:
    if output in (Format.JSON, Format.YAML):
        _print_object({"apiVersion": "v1", "kind": "List", "items": list(map(_manifest, jobs))}, output)
    elif output is Format.NAME:
        for job in jobs:
            print(f"{KIND.lower()}.{GROUP}/{job.name}")
    elif rows := [_row(job, with_namespace, wide=output is Format.WIDE) for job in jobs]:
        print(*table([list(rows[0]), *([printable(cell) for cell in row.values()] for row in rows)]), sep="\n")


def print_submitted(jobs: Sequence[Job], output: Format | None, dry_run: bool) -> None:
    if output in (Format.JSON, Format.YAML) and len(jobs) == 1:
        _print_object(_manifest(jobs[0]), output)
    elif output:
        print_jobs(jobs, output, with_namespace=False)
    else:
        for job in jobs:
            done = f"has {job.status.phase.lower()} already; to train again, use another --name"
            said = "would be accepted" if dry_run else done if job.is_over else "submitted"
            print(f"{job.namespace}/{job.name} {said}")


def follow_job(job: Job, output: Format | None, timeout: float | None = None) -> None:
    """Raises unless the job succeeds."""
    warned: set[str] = set()
    last_line = None
    try:
        for status in job.watch(timeout):
            for warning in status.warnings:
                if warning not in warned:
                    warned.add(warning)
                    print(f"warning: {printable(warning)}", file=sys.stderr)
            if output in (Format.JSON, Format.YAML):
                _print_object(_manifest(job), output, in_stream=True)
            elif output is not Format.NAME and (line := _progress_line(job)) != last_line:
                print(time.strftime("%H:%M:%S"), printable(last_line := line), sep="  ", flush=True)
    except TimeoutError as error:
        raise UserError(str(error)) from None
    except KeyboardInterrupt:
        print(f"\n{job.name} goes on. `rljob suspend {job.name}` stops it.", file=sys.stderr)
        raise
    try:
        job.result()
    except UserError as error:
        raise UserError(f"{printable(str(error))}\nSee `{_logs_command(job)}`.") from None


def _logs_command(job: Job) -> str:
    role, number, _ = blamed_worker(job.manifest) or ("trainer", 0, 0)
    which = ("" if role == "trainer" else f" --role {role}") + (f" --index {number}" if number else "")
    return f"rljob logs {job.name} -n {job.namespace}{which}"


def _progress_line(job: Job) -> str:
    summary, progress = job.summary, job.status.progress
    if summary["state"] != Phase.RUNNING:
        details = [progress.activity if summary["reason"] == "Loading" and progress.activity else _cause(summary)]
    else:
        left = f"{_duration(summary['secondsLeft'])} left" if summary["secondsLeft"] else ""
        details = [f"step {_steps(summary)}", headline(progress.metrics), left]
        details += [_cause(summary)] if summary["troubled"] else []
    return "  ".join(filter(None, [job.name, summary["state"], *details]))


def _row(job: Job, with_namespace: bool, wide: bool) -> dict[str, str]:
    summary = job.summary
    cause = " ".join(_cause(summary).split()) if summary["troubled"] else ""
    row = {"NAMESPACE": job.namespace} if with_namespace else {}
    row |= {
        "NAME": job.name,
        "PHASE": summary["state"],
        "STEP": _steps(summary),
        "LEFT": _duration(summary["secondsLeft"]) if summary["secondsLeft"] else "-",
        "REWARD": _number(summary["reward"]),
        "LOSS": _number(summary["loss"]),
        "DEVICES": str(summary["devices"]["total"]),
        "RESTARTS": str(summary["restarts"]),
        "AGE": _duration(time.time() - parse_time(summary["created"])),
    }
    if wide:
        further = {"ALGORITHM": summary["algorithm"], "MODEL": summary["model"], "OUTPUT": job.status.output_uri}
        return row | {column: text or "-" for column, text in further.items()} | {"CAUSE": cause}
    return row | {"CAUSE": cause if len(cause) <= _MAX_CAUSE_LENGTH else f"{cause[: _MAX_CAUSE_LENGTH - 3]}..."}


def _cause(summary: dict[str, Any]) -> str:
    return ": ".join(filter(None, [summary["reason"] if summary["troubled"] else "", summary["message"]]))


def _steps(summary: dict[str, Any]) -> str:
    return f"{summary['step']}/{summary['totalSteps'] or '?'}"


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.3g}"


def _duration(seconds: float) -> str:
    """Its two largest units, as in 3h12m."""
    parts: list[str] = []
    rest = max(round(seconds), 0)
    for unit, size in _UNITS:
        count, rest = divmod(rest, size)
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return "".join(parts[:2]) or "0s"


def _manifest(job: Job) -> dict[str, Any]:
    metadata = {key: value for key, value in job.manifest["metadata"].items() if key != "managedFields"}
    return job.manifest | {"metadata": metadata}


def _print_object(value: Any, output: Format | None, in_stream: bool = False) -> None:
    if output is Format.JSON:
        print(json.dumps(value, indent=None if in_stream else 2), flush=True)
    else:
        print(yaml.safe_dump(value, explicit_start=in_stream), end="", flush=True)
