"""The life cycle under seeded random pod events, stale reads, failed requests and crashes between actions."""

import asyncio
import random

import pytest

from rljob_api.status import parse_time
from rljob_operator.kube.errors import ApiError
from tests.operator import kubelet
from tests.operator.controller.simulation import Crash, SimulatedOperator, Store
from tests.operator.team import TWO_PODS, manifest


def label(pod, name):
    return pod["metadata"]["labels"][f"rljob.dev/{name}"]


def phase(pod):
    return pod.get("status", {}).get("phase", "Pending")


def started(pod):
    return parse_time(pod["status"]["containerStatuses"][0]["state"]["running"]["startedAt"])


class World:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.lost = set()  # the UIDs of pods whose node is gone
        self.faults = 0  # what may count against backoffLimit
        self.disturbances = 0  # what may restart the trainer
        self.calm = False
        self.final_phase = None
        self.names = set()
        self.store = None
        shape = self.random.choice([{}, TWO_PODS, TWO_PODS | {"allocation": "hf.d2+d2"}, {"allocation": "hf.d1+d1"}])
        spec = shape | {"backoffLimit": self.random.choice([0, 2, 50]), "startupDeadlineSeconds": 10**6}
        self.store = Store(manifest("job", **spec), self.check)
        self.operator = SimulatedOperator(self.store, self.between_requests)
        self.gentle = self.random.random() < 0.4  # only what must never count as a failure

    def check(self, changed):
        if self.store is None:
            return
        if changed["kind"] == "Pod":
            alive = [
                pod for pod in self.store.pods if phase(pod) == "Running" and pod["metadata"]["uid"] not in self.lost
            ]
            assert len({label(pod, "attempt") for pod in alive if label(pod, "role") == "trainer"}) <= 1
            if changed["metadata"]["uid"] not in self.names:
                self.names.add(changed["metadata"]["uid"])
                assert self.final_phase is None, "a pod was made for a finished job"
                if label(changed, "role") == "trainer":
                    assert int(label(changed, "attempt")) == self.store.status.attempt, "it was not stored first"
            return
        status = self.store.status
        assert self.final_phase in (None, status.phase)
        self.final_phase = status.phase if status.finished else None
        assert status.failures <= min(self.faults, self.store.job["spec"]["backoffLimit"] + 1)
        assert status.restarts <= self.disturbances

    def between_requests(self):
        roll = 1 if self.calm else self.random.random()
        if roll < 0.02:
            raise Crash
        if roll < 0.04:
            raise ApiError(503, "no answer")
        if roll < 0.10:
            self.disturb()
        elif roll < 0.20:
            self.operator.hear(self.random.randint(1, 5))

    def set_status(self, pod, status):
        pod["status"] = status
        self.store.changed(pod)

    def tend(self, pod):
        """The next thing that a healthy node does for a pod."""
        if pod["metadata"]["uid"] in self.lost:
            return
        if "deletionTimestamp" in pod["metadata"]:
            if phase(pod) == "Running":
                self.set_status(pod, kubelet.ended(self.store.now, "preempted"))
            else:
                self.store.delete(pod, 0)
        elif phase(pod) == "Pending":
            pod["spec"]["nodeName"] = "node"
            self.set_status(pod, kubelet.running(self.store.now))

    def pass_time(self, seconds):
        self.store.now += seconds
        for pod in filter(self.store.overdue, self.store.pods):
            self.tend(pod)

    def change_spec(self, **fields):
        self.store.job["spec"] |= fields
        self.store.job["metadata"]["generation"] += 1
        self.store.changed(self.store.job)

    def disturb(self):
        store, roll = self.store, self.random.random()
        pods = [pod for pod in store.pods if pod["metadata"]["uid"] not in self.lost]
        if roll < 0.04:
            self.change_spec(suspend=not store.job["spec"].get("suspend") and self.random.random() < 0.6)
        elif roll < 0.08 and "+" in store.job["spec"].get("allocation", ""):
            self.change_spec(generation={"replicas": self.random.randint(0, 3)})
        elif roll < 0.25 or not pods:
            self.pass_time(self.random.choice([1, 3, 11, 45, 200]))
        elif roll < 0.85:
            self.tend(self.random.choice(pods))
        else:
            self.harm(self.random.choice(pods))

    def harm(self, pod):
        store, now = self.store, self.store.now
        kinds = ["delete", "vanish"]
        if phase(pod) == "Running" and not self.gentle:
            kinds += [
                "crash",
                "crash",
                "kill",
                "freeze",
                "lose",
                self.random.choice(["crash", "crash", "fail", "done"]),
            ]
        kind, is_trainer = self.random.choice(kinds), label(pod, "role") == "trainer"
        self.disturbances += is_trainer
        self.faults += is_trainer and kind not in ("delete", "vanish", "done")
        if kind in ("delete", "vanish"):
            store.delete(pod, 30 if kind == "delete" else 0)
        elif kind == "freeze":
            self.set_status(pod, kubelet.frozen(started(pod) - 1, since=now))
        elif kind == "lose":
            self.lost.add(pod["metadata"]["uid"])
            self.set_status(pod, kubelet.on_lost_node(started(pod), since=now))
        else:
            self.set_status(pod, kubelet.ended(now, {"crash": "retry", "fail": "failed", "done": "done"}.get(kind)))

    async def storm(self, steps):
        for _ in range(steps):
            roll = self.random.random()
            if roll < 0.5:
                self.disturb()
            elif roll < 0.7:
                self.operator.hear(self.random.choice([1, 2, 5, None]))
            else:
                try:
                    await self.operator.look()
                except Crash:
                    self.operator = SimulatedOperator(self.store, self.between_requests)
                    self.operator.hear(self.random.randint(0, len(self.store.log)))

    async def settle(self):
        """Nothing goes wrong any more, and the operator looks only after an event or when it asked to."""
        self.calm = True
        self.change_spec(suspend=False)
        for _ in range(200):
            if self.operator.hear():
                await self.operator.look()
                for pod in self.store.pods:
                    self.tend(pod)
            elif self.operator.wake_at is not None:
                self.pass_time(max(self.operator.wake_at - self.store.now, 0))
                await self.operator.look()
            else:
                return
        raise AssertionError(f"it never comes to rest: {self.store.status!r}")


async def run(seed):
    world = World(seed)
    await world.storm(world.random.choice([30, 100, 250]))
    await world.settle()
    store = world.store
    if not store.status.finished:
        running = [pod for pod in store.pods if phase(pod) == "Running"]
        spec = store.job["spec"]
        servers = {"hf.d2+d2": 2, "hf.d1+d1": 1}.get(spec.get("allocation"), 0)
        servers = spec.get("generation", {}).get("replicas", servers)
        assert sum(label(pod, "role") == "generation" for pod in running) == servers == store.status.ready_replicas
        assert store.status.phase == "Starting"
        for pod in running:
            if label(pod, "role") == "trainer":
                world.set_status(pod, kubelet.ended(store.now, "done"))
        await world.settle()
        assert store.status.phase == "Succeeded"
    assert store.status.phase == "Succeeded" or not world.gentle
    # What is left holds no devices, and is at most two attempts' trainers and one failure of each server.
    assert {phase(pod) for pod in store.pods} <= {"Succeeded", "Failed"}
    assert len({label(pod, "attempt") for pod in store.pods if label(pod, "role") == "trainer"}) <= 2
    servers = [label(pod, "index") for pod in store.pods if label(pod, "role") == "generation"]
    assert len(servers) == len(set(servers))
    return store.status


@pytest.mark.parametrize("seeds", [range(100), pytest.param(range(100, 2000), marks=pytest.mark.slow)], ids=str)
def test_attempts_never_overlap_no_pod_leaks_and_a_finished_job_stays_finished(seeds):
    ends = []
    for seed in seeds:
        try:
            ends.append(asyncio.run(run(seed)))
        except Exception as error:
            error.add_note(f"with seed {seed}")
            raise
    assert {"Completed", "BackoffLimitExceeded"} <= {status.reason for status in ends}
    assert max(status.restarts for status in ends) >= 3
