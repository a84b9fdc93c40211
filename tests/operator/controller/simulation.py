"""A cluster in memory, with a clock that a test turns, for the operator's real reconciler to act on.

It can do what a real API server cannot be made to: show any old state, and stop the operator between two requests.
"""

import json
import uuid

from rljob_api.status import JobStatus, format_time, parse_time
from rljob_operator.controller.cache import Cache
from rljob_operator.controller.reconcile import Reconciler
from rljob_operator.jobs.config import Config
from rljob_operator.jobs.names import Key
from rljob_operator.kube.async_client import AsyncKube
from rljob_operator.kube.errors import ApiError

KEY = Key("team", "job")
CONFIG = Config(name="operator", namespace="system", worker={"images": {"hf": "worker"}})


class Crash(Exception):
    pass


class Store:
    """The job and its pods, and every change that was ever made to them."""

    def __init__(self, job, on_change):
        self.now, self.log, self.objects, self._on_change = 1_800_000_000.0, [], {}, on_change
        self.owned = {}  # the job's other objects, by kind and name
        self.add(job | {"metadata": {"name": KEY.name, "generation": 1}})

    @property
    def job(self):
        return self.objects[KEY.name]

    @property
    def status(self):
        return JobStatus.model_validate(self.job.get("status", {}))

    @property
    def pods(self):
        return [each for each in self.objects.values() if each["kind"] == "Pod"]

    def add(self, body):
        uid = str(uuid.UUID(int=len(self.log) << 96))
        body["metadata"] |= {"namespace": KEY.namespace, "uid": uid, "creationTimestamp": format_time(self.now)}
        self.objects[body["metadata"]["name"]] = body
        return self.changed(body)

    def changed(self, body, event="MODIFIED"):
        body["metadata"]["resourceVersion"] = str(len(self.log) + 1)
        self.log.append((event, json.loads(json.dumps(body))))
        self._on_change(self.log[-1][1])
        return self.log[-1][1]

    def delete(self, pod, grace=30):
        runs = "nodeName" in pod["spec"] and pod.get("status", {}).get("phase") not in ("Failed", "Succeeded")
        grace = grace if runs else 0
        if not grace or "deletionTimestamp" not in pod["metadata"]:
            pod["metadata"] |= {"deletionTimestamp": format_time(self.now + grace), "deletionGracePeriodSeconds": grace}
        if not grace:
            del self.objects[pod["metadata"]["name"]]
        return self.changed(pod, "MODIFIED" if grace else "DELETED")

    def overdue(self, pod):
        return "deletionTimestamp" in pod["metadata"] and parse_time(pod["metadata"]["deletionTimestamp"]) <= self.now

    def _serve_owned(self, method, kind, name, body, dry_run):
        key = kind, name or body["metadata"]["name"]
        if method == "GET" and key not in self.owned:
            raise ApiError(404, "not found")
        if method == "POST" and key in self.owned:
            raise ApiError(409, "already exists")
        if method == "POST" and not dry_run:
            self.owned[key] = body
        return self.owned.get(key, body)

    def serve(self, method, path, body, dry_run=False):
        kind, _, name = path.partition(f"/{KEY.namespace}/")[2].partition("/")
        if kind == "rljobs" and method == "PUT":
            if body["metadata"]["resourceVersion"] != self.job["metadata"]["resourceVersion"]:
                raise ApiError(409, "the object has been modified")
            self.job["status"] = body["status"]
            return self.changed(self.job)
        if kind == "events":
            return {"items": [], "metadata": {}}
        if kind not in ("rljobs", "pods"):
            return self._serve_owned(method, kind, name, body, dry_run)
        if method == "POST":
            if body["metadata"]["name"] in self.objects:
                raise ApiError(409, "already exists")
            return self.add(body)
        if not name:
            return json.loads(json.dumps({"items": self.pods, "metadata": {}}))
        found = self.objects.get(name)
        if found is None or (method == "DELETE" and body["preconditions"]["uid"] != found["metadata"]["uid"]):
            raise ApiError(404, "not found")
        return (
            self.delete(found, body.get("gracePeriodSeconds", 30))
            if method == "DELETE"
            else json.loads(json.dumps(found))
        )


class SimulatedOperator(AsyncKube):
    """One life of the operator's process. `between` is called before and after each request, and may raise."""

    def __init__(self, store, between):
        self._store, self._between, self._heard, self._crashed = store, between, 0, False
        self._cache = Cache()
        self._reconciler = Reconciler(self, self._cache, CONFIG, b"key", lambda: store.now)
        self.wake_at = None

    async def request(self, method, path, body=None, **query):
        try:
            if self._crashed:
                raise Crash
            self._between()
            answer = self._store.serve(method, path, body, dry_run="dryRun" in query)
            self._between()
        except Crash:
            self._crashed = True
            raise
        return answer

    def hear(self, count=None):
        """Takes in so many of the watch's events, or all. Whether there were any."""
        events = self._store.log[self._heard :][:count]
        self._heard += len(events)
        for event, body in events:
            if event == "DELETED":
                self._cache.remove(KEY, body["metadata"]["uid"])
            elif body["kind"] == "Pod":
                self._cache.put_pod(KEY, body)
            else:
                self._cache.put_job(body)
        return bool(events)

    async def look(self):
        try:
            self.wake_at = await self._reconciler.reconcile(KEY)
        except ApiError:
            self.wake_at = self._store.now + 1
        if self._crashed:  # the error of a request beside it was raised first
            raise Crash
