"""A crowded namespace on the real API server. No operator serves it, so it stays as it is written."""

import random
import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

from rljob_api.lifecycle import WorkerId
from rljob_api.status import JobStatus, format_time
from rljob_operator.jobs.config import Config
from rljob_operator.jobs.history import History
from rljob_operator.jobs.job import Job
from rljob_operator.jobs.objects.pods import worker_pod
from rljob_operator.kube.kinds import CONFIG_MAPS, EVENTS, JOBS, PODS, Kind
from tests.operator import kubelet
from tests.operator.team import Team

NODES = Kind("v1", "nodes")
LOG_LINES = 5000
CONFIG = Config(name="operator", namespace="system", worker={"images": {"hf": "worker"}})


@dataclass(frozen=True)
class Size:
    jobs: int
    pods: int
    steps: int


@contextmanager
def crowded(api_server, size, output):
    """`big` runs, with the pods and the steps. The other jobs have succeeded, and have their model in `output`."""
    team = Team(api_server, api_server.new_namespace())
    with _node_with_logs(api_server, team.namespace), ThreadPoolExecutor(8) as pool:
        try:
            list(pool.map(lambda number: _finished_job(team, f"done-{number:04}", output), range(size.jobs - 1)))
            _big_job(team, size, pool)
            yield team
        finally:
            for kind in (PODS, JOBS, CONFIG_MAPS, EVENTS):
                # In pages, since one request for a thousand takes longer than the client waits.
                while len(team.request("DELETE", kind, "", {"gracePeriodSeconds": 0}, "limit=50")["items"]) == 50:
                    pass


def _set_status(team, name, **fields):
    status = JobStatus(observed_generation=1, **fields).as_json()
    return team.request("PATCH", JOBS, f"{name}/status", {"status": status})


def _finished_job(team, name, output):
    job = team.submit(name)
    metrics = {"reward": 0.5, **{f"metric/{number}": 1 / 3 for number in range(40)}}
    progress = {"step": 2, "total_steps": 2, "metrics": metrics}
    _set_status(team, name, phase="Succeeded", reason="Completed", progress=progress, output_uri=str(output))
    history = History()
    history.curves.extend({"step": step, "reward": step / 4} for step in (1, 2))
    team.create(history.as_config_map(job))


def _big_job(team, size, pool):
    team.submit("big", allocation=f"hf.d{size.pods - 1}+d1")
    progress = {"step": size.steps, "total_steps": 2 * size.steps, "metrics": {"reward": size.steps}}
    fields = {"phase": "Running", "reason": "Training", "ready_replicas": size.pods - 1, "progress": progress}
    body = _set_status(team, "big", pinned={"trainer_image": "worker", "generation_image": "worker"}, **fields)
    job, history, draw = Job.read(body), History(), random.Random(0)
    history.curves.extend(
        {"step": step, "reward": step, "step_seconds": 2, **{f"metric/{number}": draw.random() for number in range(60)}}
        for step in range(1, size.steps + 1)
    )
    history.add_samples([{"step": size.steps, "row": n // 8, "prompt": "p", "reward": n} for n in range(16)])
    team.create(history.as_config_map(body))

    def start(worker):
        pod = worker_pod(job, job.status.pinned, worker, CONFIG)
        pod["spec"]["nodeName"] = team.namespace
        team.set_status(team.create(pod)["metadata"]["name"], kubelet.running(time.time()))

    def tell(number):
        about = job.names.reference | {"namespace": team.namespace}
        event = {
            "reason": "Told",
            "message": f"event {number:03} " + "x" * 900,
            "lastTimestamp": format_time(number + 1),
        }
        team.create(
            {"apiVersion": "v1", "kind": "Event", "metadata": {"name": f"e{number}"}, "involvedObject": about, **event}
        )

    list(pool.map(start, [WorkerId("trainer", 0, 0), *(WorkerId("generation", n, 0) for n in range(size.pods - 1))]))
    list(pool.map(tell, range(120)))


@contextmanager
def _node_with_logs(api_server, name):
    """The API server asks a pod's kubelet for its log. This one, on loopback, answers only that."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            address = urlsplit(self.path)
            pod, (tail,) = address.path.split("/")[3], parse_qs(address.query).get("tailLines", [LOG_LINES])
            self.send_response(200)
            self.end_headers()
            self.wfile.write("".join(f"line {n} of {pod}\n" for n in range(LOG_LINES - int(tail), LOG_LINES)).encode())

        def log_message(self, *_):
            pass

    tls, cluster = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), Team(api_server, None)
    tls.load_cert_chain(api_server.folder / "server.crt", api_server.folder / "server.key")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        status = {
            "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": server.server_port}},
        }
        cluster.create({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}, "status": status})
        thread = threading.Thread(target=server.serve_forever, args=(0.05,))
        thread.start()
        try:
            yield
        finally:
            server.shutdown()
            thread.join()
            cluster.request("DELETE", NODES, name)
