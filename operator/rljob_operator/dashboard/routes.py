"""What the page asks for. Each route is a blocking function of the viewer's source, and gives JSON."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import yaml

from rljob_operator.dashboard.step_time import step_time
from rljob_operator.jobs.history import Json
from rljob_operator.jobs.source import Source
from rljob_operator.jobs.standing import blamed_worker
from rljob_operator.jobs.summary import allocation, group_size, plan_of, summarize
from rljob_operator.kube.errors import ApiError

_JOB = "/api/jobs/{namespace:[^/]+}/{name:[^/]+}"  # the default pattern would refuse a folder with braces in its name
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
    return {"jobs": [summarize(job, glance) for job, glance in jobs], "namespaces": namespaces}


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
    ("GET", _JOB): _job,
    ("GET", f"{_JOB}/rights"): lambda call: call.source.rights(call.job()),
    ("GET", f"{_JOB}/samples"): _samples,
    ("GET", f"{_JOB}/workers"): lambda call: call.source.workers(call.job()),
    ("GET", f"{_JOB}/events"): lambda call: call.source.events(call.job()),
    ("GET", f"{_JOB}/logs/{{worker}}"): lambda call: {"text": call.source.log(call.job(), call.values["worker"])},
    ("GET", f"{_JOB}/manifest"): _manifest,
    ("POST", f"{_JOB}/suspend"): _suspend,
    ("POST", f"{_JOB}/scale"): _scale,
}
