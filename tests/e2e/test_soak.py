"""Seeded faults of every kind, one after the other, on one synchronous job. Each takes about a minute."""

import os
import random
import time
from contextlib import contextmanager

import pytest

from tests.e2e.marks import SLOW
from tests.e2e.several_nodes import apart, assert_same_training, drained, nodes_of, until_usable
from tests.e2e.team import step_of
from tests.e2e.tiny_jobs import tiny_job
from tests.support.cluster.network import IPV6

FAULTS = int(os.environ.get("RLJOB_SOAK_FAULTS", 200))
STEPS = 20 * FAULTS
pytestmark = [pytest.mark.timeout(3600 + 300 * FAULTS), *SLOW]


class Faults:
    def __init__(self, job, release, nodes, bucket):
        self._job, self._release, self._nodes, self._bucket = job, release, nodes, bucket
        self._chance = random.Random(0)

    def in_turn(self):
        """Every kind comes once before any comes again."""
        kinds = [
            self.delete_pod,
            self.kill_worker,
            self.kill_operator,
            self.drain,
            self.fill_disk,
            self.cut_off,
            self.block_storage,
        ]
        while True:
            yield from self._chance.sample(kinds, len(kinds))

    def delete_pod(self):
        self._job.team.kubectl("delete", "pod", self._pod(), "--wait=false")

    def kill_worker(self):
        self._job.team.run_script(self._pod(), "signal_worker.py", "kill", check=False)

    def kill_operator(self):
        names = [pod["metadata"]["name"] for pod in self._release.operator_pods()]
        self._release.cluster.kubectl("delete", "pod", "-n", self._release.namespace, *names, "--force")

    def drain(self):
        with self._on_a_node(drained):
            pass

    def fill_disk(self):
        with self._on_a_node(lambda node: node.short_of_disk()):
            time.sleep(30)

    def cut_off(self):
        """The longest is taken for a dead node."""
        with self._on_a_node(lambda node: node.cut_off()):
            time.sleep(self._chance.choice([5, 30, 180]))

    def block_storage(self):
        iptables = "ip6tables" if IPV6 else "iptables"
        rule = ("INPUT", "-p", "tcp", "--dport", self._bucket.port, "-j", "REJECT", "--reject-with", "tcp-reset")
        self._release.cluster.run(iptables, "--insert", *rule)
        time.sleep(self._chance.choice([5, 20, 40]))
        self._release.cluster.run(iptables, "--delete", *rule)

    def _pod(self):
        return self._chance.choice(sorted(self._job.ready_pods(self._chance.choice(["trainer", "generation"]))))

    @contextmanager
    def _on_a_node(self, fault):
        used = nodes_of(self._job, self._chance.choice(["trainer", "generation"]))
        with fault(node := self._nodes[self._chance.choice(sorted(used & self._nodes.keys()))]):
            yield
        until_usable(node)


def finishes(job):
    """However long it takes, while it gets on."""
    for goal in range(100, STEPS, 100):
        job.until(f"step {goal}", lambda status, goal=goal: step_of(status) >= goal)
    return job.succeeds()


def test_a_soak_ends_with_an_unbroken_runs_weights(release, nodes, bucket, tiny_team, tmp_path):
    settings = bucket.settings | {"allocation": "hf.d2+d2", "steps": STEPS, "checkpoint": {"everySteps": 2}}
    unbroken = tiny_team.submit(tiny_job("unbroken", "grpo", **settings))
    finishes(unbroken)
    expected = bucket.download(unbroken, tmp_path)
    tiny_team.kubectl("delete", "rljob", unbroken.name, "--cascade=foreground")

    settings |= {"trainer": apart("trainer") | {"devicesPerPod": 1}, "generation": apart("generation")}
    for role in ("trainer", "generation"):
        settings[role]["template"]["spec"]["shareProcessNamespace"] = True  # or the worker could not be killed
    settings |= {"unresponsiveSeconds": 20, "backoffLimit": 5, "forgiveFailuresAfterCheckpoint": True}
    job = tiny_team.submit(tiny_job("soaked", "grpo", hooks={"beforeStep": "recipe:plod"}, **settings))
    for number, fault in zip(range(FAULTS), Faults(job, release, nodes, bucket).in_turn(), strict=False):
        job.trains_on()
        job.until("all four workers", lambda _: len(job.ready_pods("")) == 4)
        print(f"fault {number}: {fault.__name__}", flush=True)
        fault()

    job.trains_on()
    job.hurry()
    assert finishes(job)["restarts"] >= FAULTS // 7
    assert_same_training(bucket.download(job, tmp_path), expected, STEPS)
