"""What the page asks for. Each route is a blocking function of the viewer's source, and gives JSON."""

import json
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import yaml

from rljob_api.status import Edit
from rljob_operator.dashboard.sample_search import Search
from rljob_operator.dashboard.step_time import step_time
from rljob_operator.jobs.differences import differences, stage_of, sweep_of
from rljob_operator.jobs.history import Json
from rljob_operator.jobs.source import Source
from rljob_operator.jobs.standing import blamed_worker
from rljob_operator.jobs.summary import allocation, group_size, plan_of, summarize
from rljob_operator.kube.errors import ApiError

_JOB = "/api/jobs/{namespace:[^/]+}/{name:[^/]+}"  # the default pattern would refuse a folder with braces in its name
_MAX_COMPARED = 8
_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"


@dataclass(frozen=True)
class Call:
    source: Source
    values: Mapping[str, Any]  # from the path, and the query or the JSON body

    def job(self) -> Json:
        return self.source.job(self.values["namespace"], self.values["name"])

    def number(self, name: str) -> int | None:
        text = str(self.values.get(name, ""))
        if text and not (text.isascii() and text.isdecimal() and len(text) <= 15):
            raise ApiError(400, f"`{name}` must be a whole number, 0 or more.")
        return int(text) if text else None


def _jobs(call: Call) -> Json:
    named = [name for name in call.values.get("namespaces", "").split(",") if name]
    jobs, namespaces = call.source.jobs(named)
    summaries: list[Json] = [
        summarize(job, glance) | {"sweep": sweep_of(job), "stage": stage_of(job), "settings": {}}
        for job, glance in jobs
    ]
    sweeps = defaultdict(list)
    for index, summary in enumerate(summaries):
        if summary["sweep"]:
            sweeps[summary["namespace"], summary["sweep"], summary["stage"]].append(index)
    for runs in sweeps.values():
        for index, settings in zip(runs, differences([jobs[index][0] for index in runs]), strict=True):
            summaries[index]["settings"] = settings
    return {"jobs": summaries, "namespaces": namespaces}


def _differences(call: Call) -> Json:
    """`jobs` is a JSON list of NAMESPACE/NAME. Those that cannot be read are left out."""
    try:
        places = {key: key.rpartition("/")[::2] for key in json.loads(call.values["jobs"])[:_MAX_COMPARED]}
    except (KeyError, ValueError, TypeError, AttributeError):
        raise ApiError(400, "`jobs` must be a JSON list of NAMESPACE/NAME.") from None
    jobs = {}
    for key, place in places.items():
        with suppress(ApiError):
            jobs[key] = call.source.job(*place)
    return dict(zip(jobs, differences(list(jobs.values())), strict=True))


def _job(call: Call) -> Json:
    job = call.job()
    plan, status = plan_of(job), job.get("status", {})
    try:
        history, refusal = call.source.history(job), None
    except ApiError as error:
        history, refusal = {}, str(error)
    staleness = job["spec"].get("algorithm", {}).get("maxStaleness", 0)
    blamed = blamed_worker(job)
    return summarize(job, history.pop("glance", {}) | {"placed": call.source.placed(job)}) | {
        "blamedWorker": blamed and call.source.worker_name(job, blamed),
        "status": {key: status.get(key) for key in ("warnings", "lastFailure", "outputUri", "readyReplicas")},
        "edits": [{"step": each["step"], "text": str(Edit.model_validate(each))} for each in status.get("edits", ())],
        "checkpointStep": status.get("progress", {}).get("checkpointStep"),
        "allocation": plan
        and allocation(plan, status) | {"text": (status.get("choice") or job["spec"]).get("allocation", "d1m1p1")},
        "history": history or None,
        "historyRefusal": refusal,
        "stepTime": step_time(history["curves"], plan, staleness) if history else None,
    }


def _samples(call: Call) -> Json:
    job = call.job()
    return call.source.samples(job, call.number("step")) | {"groupSize": group_size(job)}


def _search(call: Call) -> Json:
    job, search = call.job(), Search(call.values.get("text", ""), call.values.get("source"), call.number("row"))
    lines, kept_steps = call.source.sample_lines(job, call.number("from") or 0)
    return search.page(lines) | {"groupSize": group_size(job), "keptSteps": kept_steps}


def _manifest(call: Call) -> Json:
    job = call.job()
    metadata = {key: job["metadata"].get(key) for key in ("name", "namespace", "labels")}
    annotations = job["metadata"].get("annotations", {})
    metadata["annotations"] = {key: value for key, value in annotations.items() if key != _LAST_APPLIED}
    shown: Json = {key: job[key] for key in ("apiVersion", "kind") if key in job}
    shown |= {"metadata": {key: value for key, value in metadata.items() if value}, "spec": job["spec"]}
    return {"text": yaml.safe_dump(shown, sort_keys=False, allow_unicode=True, width=120)}


def _suspend(call: Call) -> None:
    if not isinstance(call.values.get("suspend"), bool):
        raise ApiError(400, "`suspend` must be true or false.")
    call.source.suspend(call.job(), call.values["suspend"])


def _scale(call: Call) -> None:
    if (replicas := call.number("replicas")) is None:
        raise ApiError(400, "`replicas` is required.")
    call.source.scale(call.job(), replicas)


ROUTES: dict[tuple[str, str], Callable[[Call], Any]] = {
    ("GET", "/api/viewer"): lambda call: call.source.viewer(),
    ("GET", "/api/jobs"): _jobs,
    ("GET", "/api/differences"): _differences,
    ("GET", _JOB): _job,
    ("GET", f"{_JOB}/rights"): lambda call: call.source.rights(call.job()),
    ("GET", f"{_JOB}/samples"): _samples,
    ("GET", f"{_JOB}/samples/search"): _search,
    ("GET", f"{_JOB}/workers"): lambda call: call.source.workers(call.job()),
    ("GET", f"{_JOB}/events"): lambda call: call.source.events(call.job()),
    ("GET", f"{_JOB}/logs/{{worker}}"): lambda call: {"text": call.source.log(call.job(), call.values["worker"])},
    ("GET", f"{_JOB}/manifest"): _manifest,
    ("POST", f"{_JOB}/suspend"): _suspend,
    ("POST", f"{_JOB}/scale"): _scale,
}
