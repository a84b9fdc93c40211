"""Jobs in a cluster. Every request is made as the viewer, so RBAC decides what is seen and done."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from urllib3 import BaseHTTPResponse

from rljob_api.lifecycle import WorkerId
from rljob_api.spec.job import GROUP, PLURAL
from rljob_api.spec.pods import WORKER_CONTAINER
from rljob_operator.jobs.history import GLANCE_ANNOTATION, HISTORY_LABEL, History, Json, history_name, names_of
from rljob_operator.jobs.names import ATTEMPT_LABEL, INDEX_LABEL, ROLE_LABEL, UID_LABEL
from rljob_operator.jobs.recent import add_recent, recent_name
from rljob_operator.jobs.source import MAX_EVENTS, MAX_LOG_BYTES, MAX_LOG_LINES
from rljob_operator.kube.client import Kube
from rljob_operator.kube.errors import ApiError
from rljob_operator.kube.kinds import CONFIG_MAPS, EVENTS, JOBS, NAMESPACES, PODS, Kind
from rljob_operator.kube.plain import METADATA_OF_EACH

_FROM_CACHE = {"resourceVersion": "0"}  # spares etcd, which every open page would otherwise read all day
# A pod holds its devices from when it has a node until it has ended, also while it is being deleted.
_PLACED = "spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed"
_NAMESPACE = re.compile(r"[a-z0-9][-a-z0-9]{0,62}")
_MAX_NAMESPACES = 50
_PODS_WITH_EVENTS = 4


class ClusterSource:
    def __init__(self, kube: Kube, only_namespace: str | None = None) -> None:
        self._kube, self._only = kube, only_namespace

    def viewer(self) -> Json:
        return {"mode": "cluster", "name": self._user_name(), "place": self._kube.context}

    def jobs(self, namespaces: list[str]) -> tuple[list[tuple[Json, Json]], list[str] | None]:
        named = list(dict.fromkeys(filter(_NAMESPACE.fullmatch, namespaces)))
        if self._only:
            found, readable = self._with_pods(self._only), [self._only]
            others = [namespace for namespace in named if namespace != self._only]
        else:
            with _unless(403):
                return self._with_pods(None), None
            found, readable, others = [], [], self._likely_namespaces(named)
        for namespace in others[:_MAX_NAMESPACES]:
            with _unless(403):
                found += self._with_pods(namespace)
                readable.append(namespace)
        return found, readable

    def job(self, namespace: str, name: str) -> Json:
        return dict(self._kube.get(JOBS.path(namespace, name)))

    def rights(self, job: Json) -> Json:
        return {"suspend": self._may_patch(job, ""), "scale": self._may_patch(job, "scale")}

    def history(self, job: Json) -> Json:
        history = self._stored(job)
        with _unless(404):
            add_recent(history, self._kube.get(CONFIG_MAPS.path(job["metadata"]["namespace"], recent_name(job))))
        return history.view()

    def samples(self, job: Json, step: int | None) -> Json:
        kept = self._stored(job).samples
        steps = sorted(kept)
        chosen = max(steps, key=lambda each: each if step is None else -abs(each - step), default=None)
        return {"step": chosen, "steps": steps, "lines": [] if chosen is None else kept[chosen]}

    def sample_lines(self, job: Json, first_step: int) -> tuple[list[bytes], int]:
        kept = self._stored(job).samples
        lines = (line for step in sorted(kept) if step >= first_step for line in kept[step])
        return [json.dumps(line).encode() for line in lines], len(kept)

    def workers(self, job: Json) -> list[Json]:
        uid = job["metadata"]["uid"]
        pods = self._kube.get(PODS.path(job["metadata"]["namespace"]), labelSelector=f"{UID_LABEL}={uid}")
        workers = [
            _worker(pod)
            for pod in pods["items"]
            if _is_owned(pod["metadata"], uid) and ROLE_LABEL in pod["metadata"]["labels"]
        ]
        return sorted(workers, key=lambda each: (each["role"] != "trainer", -each["attempt"], each["number"]))

    def placed(self, job: Json) -> dict[str, int] | None:
        uid = job["metadata"]["uid"]
        with _unless(403):
            return self._placed(job["metadata"]["namespace"], f"{UID_LABEL}={uid}")[uid]
        return None

    def worker_name(self, job: Json, worker: WorkerId) -> str:
        return names_of(job).pod(worker)

    def events(self, job: Json) -> list[Json]:
        """The job's, and those of the first few pods that are not running: they say why."""
        uids = [job["metadata"]["uid"]]
        with _unless(403):
            idle = [worker for worker in self.workers(job) if worker["state"] != "Running"]
            idle.sort(key=lambda worker: bool(worker["node"]))  # why a pod has no node is told nowhere else
            uids += [worker["uid"] for worker in idle[:_PODS_WITH_EVENTS]]
        route = EVENTS.path(job["metadata"]["namespace"])
        found = [self._kube.get(route, fieldSelector=f"involvedObject.uid={uid}")["items"] for uid in uids]
        events = sorted((event for items in found for event in items), key=_event_order, reverse=True)
        return [
            {"time": _event_order(event)[0], "about": event["involvedObject"].get("name", "")}
            | {key: event.get(key, "") for key in ("type", "reason", "message")}
            for event in events[:MAX_EVENTS]
        ]

    def log(self, job: Json, worker: str) -> str:
        if worker not in [each["name"] for each in self.workers(job)]:
            raise ApiError(404, f"The job has no pod named {worker}. It may have been replaced.")
        content = bytearray()
        with self.open_log(job, worker, tail=MAX_LOG_LINES) as log:
            for chunk in log.stream():
                content += chunk
                del content[:-MAX_LOG_BYTES]
        return content.decode(errors="replace")

    def open_log(
        self, job: Json, pod: str, tail: int | None = None, follow: bool = False
    ) -> AbstractContextManager[BaseHTTPResponse]:
        route = PODS.path(job["metadata"]["namespace"], pod, "log")
        return self._kube.reading(route, container=WORKER_CONTAINER, tailLines=tail, follow=follow)

    def suspend(self, job: Json, suspended: bool) -> None:
        self._patch(job, {"suspend": suspended})

    def scale(self, job: Json, replicas: int) -> None:
        self._patch(job, {"replicas": replicas}, "scale")

    def _patch(self, job: Json, spec: Json, *subresource: str) -> None:
        metadata, phase = job["metadata"], job.get("status", {}).get("phase")
        if phase in ("Succeeded", "Failed"):
            rule = "a finished job does not run again unless its training settings are edited"
            raise ApiError(409, f"{metadata['name']} has {phase.lower()}, and {rule}.")
        route = JOBS.path(metadata["namespace"], metadata["name"], *subresource)
        self._kube.request("PATCH", route, {"spec": spec})

    def _stored(self, job: Json) -> History:
        with _unless(404):
            route = CONFIG_MAPS.path(job["metadata"]["namespace"], history_name(job))
            return History.from_config_map(self._kube.get(route))
        return History()

    def _user_name(self) -> str:
        review = self._review("authentication.k8s.io/v1", "SelfSubjectReview")
        return str(review["userInfo"].get("username", ""))

    def _may_patch(self, job: Json, subresource: str) -> bool:
        wanted = {"verb": "patch", "group": GROUP, "resource": PLURAL, "subresource": subresource}
        wanted |= {key: job["metadata"][key] for key in ("namespace", "name")}
        review = self._review("authorization.k8s.io/v1", "SelfSubjectAccessReview", spec={"resourceAttributes": wanted})
        return bool(review["allowed"])

    def _review(self, api_version: str, kind: str, **fields: Any) -> Any:
        review = {"apiVersion": api_version, "kind": kind, **fields}
        return self._kube.request("POST", Kind.of(review).path(None), review)["status"]

    def _likely_namespaces(self, named: list[str]) -> list[str]:
        """Kubernetes cannot say where someone has rights, so these are tried."""
        account = self._user_name().split(":")
        likely = [*named, *(account[2:3] if account[:2] == ["system", "serviceaccount"] else ()), self._kube.namespace]
        with _unless(403):
            listed = self._kube.get(NAMESPACES.path(None), accept=METADATA_OF_EACH, **_FROM_CACHE)
            likely += [item["metadata"]["name"] for item in listed["items"]]
        return list(dict.fromkeys(likely))

    def _with_pods(self, namespace: str | None) -> list[tuple[Json, Json]]:
        jobs = self.listed(namespace)
        with _unless(403):
            placed = self._placed(namespace, UID_LABEL) if jobs else {}
            return [(job, glance | {"placed": placed[job["metadata"]["uid"]]}) for job, glance in jobs]
        return jobs

    def _placed(self, namespace: str | None, selector: str) -> dict[str, dict[str, int]]:
        """For any job's UID, its pods of each role that hold devices."""
        query = _FROM_CACHE | {"labelSelector": selector, "fieldSelector": _PLACED}
        listed = self._kube.get(PODS.path(namespace), accept=METADATA_OF_EACH, **query)
        counts: dict[str, dict[str, int]] = defaultdict(lambda: {"trainer": 0, "generation": 0})
        for metadata in (item["metadata"] for item in listed["items"] or ()):
            uid, role = metadata["labels"][UID_LABEL], metadata["labels"].get(ROLE_LABEL)
            if role in counts[uid] and _is_owned(metadata, uid):
                counts[uid][role] += 1
        return counts

    def _glances(self, namespace: str | None) -> dict[tuple[str, str], Json]:
        glances, query = {}, _FROM_CACHE | {"labelSelector": HISTORY_LABEL}
        with _unless(403):
            listed = self._kube.get(CONFIG_MAPS.path(namespace), accept=METADATA_OF_EACH, **query)
            for metadata in (item["metadata"] for item in listed["items"] or ()):
                try:
                    glance = dict(json.loads(metadata["annotations"][GLANCE_ANNOTATION]))
                except (KeyError, TypeError, ValueError):
                    continue
                glances[metadata["namespace"], metadata["name"]] = glance
        return glances

    def listed(self, namespace: str | None, selector: str | None = None) -> list[tuple[Json, Json]]:
        """Each job with its glance, which is empty for a viewer who may not read the histories."""
        jobs = self._kube.get(JOBS.path(namespace), labelSelector=selector, **_FROM_CACHE)["items"]
        glances = self._glances(namespace) if jobs else {}
        return [(job, glances.get((job["metadata"]["namespace"], history_name(job)), {})) for job in jobs]


@contextmanager
def _unless(status: int) -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        if error.status != status:
            raise


def _is_owned(metadata: Json, uid: str) -> bool:
    return any(owner["uid"] == uid for owner in metadata.get("ownerReferences", ()))


def _event_order(event: Json) -> tuple[str, int]:
    """Times have whole seconds, and many events share one."""
    metadata = event["metadata"]
    return event.get("lastTimestamp") or metadata["creationTimestamp"], int(metadata["resourceVersion"])


def _worker(pod: Json) -> Json:
    metadata, status = pod["metadata"], pod.get("status", {})
    main: Json = next((each for each in status.get("containerStatuses", ()) if each["name"] == WORKER_CONTAINER), {})
    reasons = [detail.get("reason") for detail in main.get("state", {}).values()]
    state = next(filter(None, [status.get("reason"), *reasons]), status.get("phase", "Pending"))
    return {
        "name": metadata["name"],
        "uid": metadata["uid"],
        "role": metadata["labels"][ROLE_LABEL],
        "number": int(metadata["labels"].get(INDEX_LABEL, 0)),
        "attempt": int(metadata["labels"].get(ATTEMPT_LABEL, 0)),
        "state": "Terminating" if "deletionTimestamp" in metadata else state,
        "node": pod["spec"].get("nodeName", ""),
    }
