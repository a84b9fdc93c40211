"""The operator against Kubernetes' Job controller, and with many running jobs.

Each measurement has a fresh, real API server with no node. Workers are stand-ins on loopback, and some of them hang.
"""

import argparse
import asyncio
import json
import random
import re
import ssl
import statistics
import tempfile
import time
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import aiohttp
import psutil
from aiohttp import web

from benchmarks.process_memory import resident_bytes
from rljob_api.protocol import HTTP_PORT, Report
from rljob_operator.controller.keeper import COPIES_PER_SECOND
from rljob_operator.jobs.cluster import ClusterSource
from rljob_operator.jobs.names import JOB_LABEL, UID_LABEL
from rljob_operator.kube.client import Kube
from rljob_operator.kube.kinds import JOBS, PODS, Kind, Object
from tests.operator import kubelet
from tests.operator.harness import Operator, running_operator
from tests.operator.team import DECOUPLED, manifest
from tests.support.cluster.api_server import ApiServer
from tests.support.cluster.waiting import wait_for

NAMESPACE = "default"
PODS_PER_JOB = 3
ANSWERS, HANGS = "127.77.0.1", "127.77.0.2"
HANGING_SHARE = 10  # one job in so many
SINGLE_JOBS = 15
CURVES_READ = 20  # jobs, drawn anew at each look
_WRITES = re.compile(
    r'^apiserver_request_total{.*dry_run="".*resource="(\w+)".*verb="(?:POST|PUT|PATCH|APPLY|DELETE)".*} (\S+)', re.M
)


def rljob(name: str) -> Object:
    """One trainer and two servers. Like the Job that it is compared with, it makes no claim."""
    return manifest(name, storage={"uri": "s3://bucket/runs"}, **DECOUPLED)


def batch_job(name: str) -> Object:
    pod = {"restartPolicy": "Never", "containers": [{"name": "worker", "image": "worker"}]}
    spec = {"parallelism": PODS_PER_JOB, "completions": PODS_PER_JOB, "template": {"spec": pod}}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}, "spec": spec}


@contextmanager
def cluster(with_operator: bool) -> Iterator[tuple[ApiServer, Operator | None]]:
    with tempfile.TemporaryDirectory() as folder, ApiServer(Path(folder)) as server:
        if not with_operator:
            yield server, None
            return
        with running_operator(server, Path(folder), {}, show_log=False) as operator:
            wait_for(lambda: operator.leads, "the operator to lead")
            yield server, operator


@asynccontextmanager
async def connect(server: ApiServer) -> AsyncIterator[aiohttp.ClientSession]:
    connector = aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=server.ca_file), limit=33)
    headers, timeout = {"Authorization": f"Bearer {server.token}"}, aiohttp.ClientTimeout(total=1800)
    async with aiohttp.ClientSession(
        server.url, connector=connector, headers=headers, timeout=timeout, raise_for_status=True
    ) as session:
        yield session


async def send(session: aiohttp.ClientSession, method: str, requests: Iterable[tuple[str, Object]]) -> None:
    headers = {"Content-Type": "application/merge-patch+json" if method == "PATCH" else "application/json"}

    async def one(path: str, body: Object) -> None:
        async with session.request(method, path, data=json.dumps(body), headers=headers) as reply:
            await reply.read()

    await asyncio.gather(*(one(path, body) for path, body in requests))


async def listed(session: aiohttp.ClientSession, kind: Kind, **query: int) -> Object:
    async with session.get(kind.path(NAMESPACE), params=query) as reply:
        return await reply.json()


async def until_pods_exist(session: aiohttp.ClientSession, jobs: list[Object]) -> float:
    """Seconds from the first request until the last pod is seen."""
    version = (await listed(session, PODS, limit=1))["metadata"]["resourceVersion"]
    metadata_only = {"Accept": "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"}
    start, missing = time.perf_counter(), PODS_PER_JOB * len(jobs)
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(send(session, "POST", ((Kind.of(job).path(NAMESPACE), job) for job in jobs)))
        # The API server ends a watch that falls behind.
        while missing:
            query = {"watch": "true", "resourceVersion": version}
            async with session.get(PODS.path(NAMESPACE), params=query, headers=metadata_only) as watch:
                while missing and (line := await watch.content.readline()):
                    event = json.loads(line)
                    version = event["object"]["metadata"]["resourceVersion"]
                    missing -= event["type"] == "ADDED"
    return time.perf_counter() - start


class StandIns:
    """Trainers whose step is the number of seconds since they began, so that a status shows its own age."""

    def __init__(self) -> None:
        self.began, self.paused_at = time.time(), 0

    @property
    def step(self) -> int:
        return self.paused_at or int(time.time() - self.began) + 1

    async def answer(self, request: web.Request) -> web.Response:
        if request.url.host == HANGS:
            await asyncio.Event().wait()
        metrics = {"loss": 1 / self.step, "reward": 1 - 1 / self.step, "tokens": 4096.0, "step_seconds": 1.0}
        if request.path == "/report":
            return web.Response(text=Report(step=self.step, total_steps=10**6, metrics=metrics).model_dump_json())
        steps = range(max(int(request.query.get("after", self.step)), 0) + 1, self.step + 1)
        return web.json_response([{"step": step, **metrics} for step in steps])

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        app = web.Application()
        app.router.add_get("/{route}", self.answer)
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
        await runner.setup()
        try:
            for address in (ANSWERS, HANGS):
                await web.TCPSite(runner, address, HTTP_PORT, backlog=2048).start()
            yield
        finally:
            await runner.cleanup()


async def writes(session: aiohttp.ClientSession) -> int:
    async with session.get("/metrics") as reply:
        return sum(int(float(count)) for kind, count in _WRITES.findall(await reply.text()) if kind != "leases")


async def keep_running(
    session: aiohttp.ClientSession, source: ClusterSource, process: psutil.Process, seconds: float
) -> str:
    pods = [pod["metadata"] for pod in (await listed(session, PODS))["items"]]
    names = sorted({pod["labels"][JOB_LABEL] for pod in pods})
    hanging, workers = set(names[::HANGING_SHARE]), StandIns()

    answering = [
        {"metadata": {"namespace": NAMESPACE, "name": name, "uid": uid}}
        for name, uid in {pod["labels"][JOB_LABEL]: pod["labels"][UID_LABEL] for pod in pods}.items()
        if name not in hanging
    ]

    async def steps() -> list[int]:
        jobs = (await listed(session, JOBS))["items"]
        return [job["status"]["progress"]["step"] for job in jobs if job["metadata"]["name"] not in hanging]

    def age_of_curves(job: Object) -> int:
        """As the dashboard reads them."""
        now = workers.step
        return now - max(source.history(job)["curves"]["steps"], default=0)

    def status(pod: Object) -> tuple[str, Object]:
        address = HANGS if pod["labels"][JOB_LABEL] in hanging else ANSWERS
        # Servers are never polled, and Kubernetes would try for ever to put a loopback address in their Service.
        address = address if pod["labels"]["rljob.dev/role"] == "trainer" else None
        return PODS.path(NAMESPACE, pod["name"], "status"), {"status": kubelet.running(time.time(), address)}

    def binding(pod: Object) -> tuple[str, Object]:
        body = {"apiVersion": "v1", "kind": "Binding", "metadata": {"name": pod["name"]}, "target": {"name": "node"}}
        return PODS.path(NAMESPACE, pod["name"], "binding"), body

    async with workers.serving():
        await send(session, "POST", map(binding, pods))
        await send(session, "PATCH", map(status, pods))
        all_up = workers.step
        while min(await steps()) < all_up:
            await asyncio.sleep(2)
        await asyncio.sleep(seconds)  # for each job's first copy, which is a whole one
        start, cpu, age, curves_age = time.monotonic(), _cpu_seconds(process), 0, 0
        # Long enough for every job's history to be saved whole again.
        while time.monotonic() < start + seconds + len(names) / COPIES_PER_SECOND:
            await asyncio.sleep(4)
            age = max(age, workers.step - min(await steps()))
            for job in random.sample(answering, min(CURVES_READ, len(answering))):
                curves_age = max(curves_age, await asyncio.to_thread(age_of_curves, job))
        cores = (_cpu_seconds(process) - cpu) / (time.monotonic() - start)
        workers.paused_at = workers.step
        while min(await steps()) < workers.step:
            await asyncio.sleep(2)
        # The last steps are still to be copied into each job's curves.
        await asyncio.sleep(1.5 * len(names) / COPIES_PER_SECOND + seconds)
        before = await writes(session)
        await asyncio.sleep(seconds)
        idle_writes = await writes(session) - before
    peak = resident_bytes("VmHWM", process.pid)
    return (
        f"{peak / 1e6:.0f} MB at most, {cores:.2f} cores, progress at most {age} s old, "
        f"curves at most {curves_age} s behind, "
        f"{idle_writes} writes but Leases in {seconds:.0f} s of no change"
    )


def _cpu_seconds(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


async def measure(server: ApiServer, operator: Operator | None, count: int, seconds: float) -> tuple[float, float]:
    """The median time of one job, and the time of `count` at once."""
    job = rljob if operator else batch_job
    async with asyncio.timeout(900), connect(server) as session:
        singles = []
        for number in range(SINGLE_JOBS):
            singles.append(await until_pods_exist(session, [job(f"single-{number}")]))
            await asyncio.sleep(0.2)
        before = {process: _cpu_seconds(process) for process in psutil.Process().children()}
        burst = await until_pods_exist(session, [job(f"job-{number}") for number in range(count)])
        spent = ", ".join(f"{process.name()} {_cpu_seconds(process) - cpu:.2f}" for process, cpu in before.items())
        print(f"CPU seconds to start {count} {job('')['kind']}s: {spent}", flush=True)
        if operator:
            source = ClusterSource(Kube.from_kubeconfig(kubeconfig=str(server.kubeconfig)))
            running = await keep_running(session, source, psutil.Process(operator.process.pid), seconds)
            print(f"{count + SINGLE_JOBS} jobs running: {running}", flush=True)
    return statistics.median(singles), burst


def main(sizes: Iterable[int] = (100, 1000), seconds: float = 24) -> None:
    for count in sizes:
        results = []
        for with_operator in (False, True):
            with cluster(with_operator) as (server, operator):
                results.append(asyncio.run(measure(server, operator, count, seconds)))
        for what, theirs, ours in zip((f"one job (median of {SINGLE_JOBS})", f"{count} jobs"), *results, strict=True):
            print(
                f"{what}, until the pods exist: {ours:.3f} s, Job controller {theirs:.3f} s, {ours / theirs:.2f} times"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[100, 1000], help="numbers of jobs")
    parser.add_argument("--seconds", type=float, default=24, help="how long the running jobs are observed")
    main(**vars(parser.parse_args()))
