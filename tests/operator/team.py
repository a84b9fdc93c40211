"""A namespace as its user, its scheduler and its kubelet see it. Plain HTTP, since kubectl takes long to start."""

import json
import random
import ssl
import threading
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from rljob_api.protocol import HTTP_PORT
from rljob_api.status import JobStatus
from rljob_operator.jobs.objects.overlay import overlay
from rljob_operator.kube.kinds import EVENTS, JOBS, PODS, Kind
from tests.operator import kubelet
from tests.support.cluster.waiting import wait_for

GRPO = {
    "algorithm": {"name": "grpo"},
    "models": {"actor": {"path": "some/model"}},
    "rewards": [{"type": "math"}],
    "data": {"train": [{"path": "rows.jsonl"}]},
}
DECOUPLED = {"allocation": "hf.d2m1p1+d1m1p1"}
TWO_PODS = {"allocation": "d2m1p1", "trainer": {"devicesPerPod": 1}, "storage": {"uri": "s3://bucket/runs"}}


def manifest(name, metadata=None, **spec):
    metadata = {"name": name} if metadata is None else metadata
    return {"apiVersion": JOBS.api_version, "kind": "RLJob", "metadata": metadata, "spec": overlay(GRPO, spec)}


class Refused(Exception):
    pass


class Team:
    def __init__(self, api_server, namespace):
        self.api_server, self.namespace = api_server, namespace
        secure = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=api_server.ca_file))
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), secure)

    def request(self, method, kind, name="", body=None, query=""):
        """None for what is not there."""
        content_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self.api_server.token}", "Content-Type": content_type}
        url = f"{self.api_server.url}{kind.path(self.namespace, *filter(None, name.split('/')))}?{query}"
        request = urllib.request.Request(url, body and json.dumps(body).encode(), headers, method=method)
        try:
            with self._opener.open(request, timeout=60) as reply:
                return json.load(reply)
        except urllib.error.HTTPError as error:
            if error.code == 404 and method in ("GET", "DELETE"):
                return None
            raise Refused(json.load(error)["message"]) from None

    def create(self, body):
        return self.request("POST", Kind.of(body), body=body, query="fieldValidation=Strict")

    def submit(self, name, metadata=None, **spec):
        return self.create(manifest(name, metadata, **spec))

    def change(self, name, **spec):
        return self.request("PATCH", JOBS, name, {"spec": spec})

    def status(self, name):
        return JobStatus.model_validate(self.request("GET", JOBS, name).get("status", {}))

    def until(self, name, **expected):
        """The job's status, once its fields have these values."""

        def reached():
            status = self.status(name)
            return all(getattr(status, field) == value for field, value in expected.items()) and status

        try:
            return wait_for(reached, str(expected), interval=0.1)
        except TimeoutError as error:
            raise AssertionError(f"{error}; the status is {self.status(name)!r}") from None

    def objects(self, kind, job):
        items = self.request("GET", kind, query=f"labelSelector=rljob.dev/job={job}")["items"]
        return {item["metadata"]["name"]: item for item in items}

    def until_pods(self, job, *ends):
        """The job's pods, once they are exactly these. `trainer-0-1` is attempt 0's trainer 1."""
        pods = {}

        def reached():
            nonlocal pods
            pods = {name.removeprefix(f"{job}-"): pod for name, pod in self.objects(PODS, job).items()}
            return set(pods) == set(ends)

        try:
            wait_for(reached, f"the pods {ends}", interval=0.1)
        except TimeoutError as error:
            raise AssertionError(f"{error}; there are {list(pods)}, and {self.status(job)!r}") from None
        return pods

    def until_event(self, job, reason):
        query = f"fieldSelector=involvedObject.name={job},reason={reason}"
        return wait_for(lambda: self.request("GET", EVENTS, query=query)["items"], f"the event {reason}")[0]

    def set_status(self, pod, status):
        self.request("PATCH", PODS, f"{pod}/status", {"status": status})

    def bind(self, pod):
        binding = {"apiVersion": "v1", "kind": "Binding", "metadata": {"name": pod}, "target": {"name": "node"}}
        self.request("POST", PODS, f"{pod}/binding", binding)

    def run(self, pod, **options):
        self.bind(pod)
        self.set_status(pod, kubelet.running(time.time(), **options))

    def start(self, name, *pods, **spec):
        """Submits a job, and runs these, which are all its pods."""
        self.submit(name, **spec)
        self.until_pods(name, *pods)
        for pod in pods:
            self.run(f"{name}-{pod}")
        self.until(name, phase="Starting")

    def end(self, pod, *arguments, **options):
        self.set_status(pod, kubelet.ended(time.time(), *arguments, **options))

    def finish_stopping(self, pod):
        """Waits until the pod is told to stop, and then removes it as its kubelet would."""
        wait_for(lambda: "deletionTimestamp" in self.request("GET", PODS, pod)["metadata"], f"{pod} to be stopped")
        self.request("DELETE", PODS, pod, {"gracePeriodSeconds": 0})


@contextmanager
def stand_in(answer):
    """A worker's HTTP port on a loopback address of its own. `answer(request)` gives the reply's bytes, or None."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if (content := answer(self)) is not None:
                self.send_response(200)
                self.end_headers()
                self.wfile.write(content)

        def log_message(self, *_):
            pass

    address = f"127.{random.randint(1, 254)}.{random.randint(1, 254)}.{random.randint(1, 254)}"
    with ThreadingHTTPServer((address, HTTP_PORT), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.05,))
        thread.start()
        try:
            yield address
        finally:
            server.shutdown()
            thread.join()
