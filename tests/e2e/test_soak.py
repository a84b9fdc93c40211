"""Seeded faults of every kind on one synchronous job.

They come in bursts: a node is broken, other faults strike while it is and while the job recovers, and then the job must
train on. A burst takes two to three minutes.
"""

import itertools
import os
import random
import subprocess
import time
from contextlib import ExitStack, contextmanager

import pytest

from tests.e2e.marks import SLOW
from tests.e2e.several_nodes import apart, assert_same_training, drained, nodes_of, until_usable
from tests.e2e.team import PATIENCE_SECONDS, step_of
from tests.e2e.tiny_jobs import tiny_job
from tests.support.cluster.network import IPV6, POD_RANGE
from tests.support.cluster.node import Node
from tests.support.cluster.waiting import wait_for

FAULTS = int(os.environ.get("RLJOB_SOAK_FAULTS", 200))
STEPS = 50 + 2 * FAULTS
BURSTS = (4, 8, 12)  # faults in each
ROLES = ("trainer", "generation")
pytestmark = [pytest.mark.timeout(3600 + 120 * FAULTS), *SLOW]


class Faults:
    def __init__(self, job, release, nodes, bucket):
        self._job, self._release, self._nodes, self._bucket = job, release, nodes, bucket
        self._chance = random.Random(0)
        self._of_nodes = self._in_turn(drained, Node.short_of_disk, Node.cut_off, Node.vanished)
        self._others = self._in_turn(
            self.delete_trainer,
            self.delete_server,
            self.kill_trainer,
            self.kill_server,
            self.kill_operator,
            self.block_storage,
            self.lose_packets,
        )
        self._sizes = self._in_turn(*BURSTS)
        self.count = 0

    def burst(self):
        size = min(next(self._sizes), FAULTS - self.count)
        used = nodes_of(self._job, self._chance.choice(ROLES)) & self._nodes.keys()
        self._broken = self._nodes[self._chance.choice(sorted(used))]
        with self._noted(next(self._of_nodes))(self._broken), ExitStack() as self._lasting:
            for fault in itertools.islice(self._others, size - 1):
                time.sleep(self._chance.choice([0, 1, 3, 8]))
                self._noted(fault)()
            time.sleep(self._chance.choice([2, 10, 30]))
        until_usable(self._broken)

    def delete_trainer(self):
        self._strike("trainer", self._delete)

    def delete_server(self):
        self._strike("generation", self._delete)

    def kill_trainer(self):
        self._strike("trainer", self._kill)

    def kill_server(self):
        self._strike("generation", self._kill)

    def kill_operator(self):
        names = [pod["metadata"]["name"] for pod in wait_for(self._release.operator_pods, "an operator", interval=1)]
        self._release.cluster.kubectl("delete", "pod", "-n", self._release.namespace, *names, "--force")

    def block_storage(self):
        rule = ("INPUT", "-p", "tcp", "--dport", self._bucket.port, "-j", "REJECT", "--reject-with", "tcp-reset")
        self._lasting.enter_context(self._filtered(*rule))

    def lose_packets(self):
        fifth = ("-m", "statistic", "--mode=random", "--probability=0.2")
        self._lasting.enter_context(self._filtered("FORWARD", "-s", POD_RANGE, "-d", POD_RANGE, *fifth, "-j", "DROP"))

    def _in_turn(self, *kinds):
        """Every kind comes once before any comes again."""
        while True:
            yield from self._chance.sample(kinds, len(kinds))

    def _noted(self, fault):
        self.count += 1
        print(f"{time.strftime('%X')} fault {self.count}: {fault.__name__}", flush=True)
        return fault

    def _strike(self, role, harm):
        """A fault counts only if it hits, so it waits for a pod that runs."""
        draw = self._chance.random()

        def hits():
            pods = [pod for pod in self._job.pods(role) if self._is_alive(pod)]
            return pods and harm(pods[int(draw * len(pods))]["metadata"]["name"])

        wait_for(hits, f"a {role} pod to harm", PATIENCE_SECONDS, interval=2)

    def _is_alive(self, pod):
        running = pod["status"]["phase"] == "Running" and "deletionTimestamp" not in pod["metadata"]
        return running and pod["spec"]["nodeName"] != self._broken.name

    def _delete(self, pod):
        return not self._job.team.kubectl("delete", "pod", pod, "--wait=false", check=False).returncode

    def _kill(self, pod):
        try:
            return "kill" in self._job.team.run_script(pod, "signal_worker.py", "kill", check=False, timeout=60).stdout
        except subprocess.TimeoutExpired:
            return False

    @contextmanager
    def _filtered(self, *rule):
        iptables = "ip6tables" if IPV6 else "iptables"
        self._release.cluster.run(iptables, "--insert", *rule)
        yield
        self._release.cluster.run(iptables, "--delete", *rule)


def finishes(job):
    """However long it takes, while it gets on."""
    for goal in range(100, STEPS, 100):
        job.until(f"step {goal}", lambda status, goal=goal: step_of(status) >= goal)
    return job.succeeds()


def test_a_soak_ends_with_an_unbroken_runs_weights(release, nodes, bucket, tiny_team, tmp_path):
    release.upgrade(f"--set=operator.nodeSelector.kubernetes\\.io/hostname={release.cluster.name}")  # it has the image
    settings = bucket.settings | {"allocation": "hf.d2+d2", "steps": STEPS}
    spread = {"trainer": apart("trainer") | {"devicesPerPod": 1}, "generation": apart("generation")}
    for role in ROLES:
        spread[role]["template"]["spec"]["shareProcessNamespace"] = True  # or the worker could not be killed
    bearing = {"unresponsiveSeconds": 20, "backoffLimit": 12, "forgiveFailuresAfterCheckpoint": True}
    bearing |= {"checkpoint": {"everySteps": 2}, "hooks": {"beforeStep": "recipe:plod"}}
    job = tiny_team.submit(tiny_job("soaked", "grpo", **settings, **spread, **bearing))
    faults = Faults(job, release, nodes, bucket)
    while faults.count < FAULTS:
        status = job.trains_on()
        job.until("all four workers", lambda _: len(job.ready_pods("")) == 4)
        print(f"step {step_of(status)}, after {status['restarts']} restarts", flush=True)
        faults.burst()

    job.trains_on()
    job.hurry()
    assert finishes(job)["restarts"] >= FAULTS // max(BURSTS)
    soaked = bucket.download(job, tmp_path)
    tiny_team.kubectl("delete", "rljob", job.name, "--cascade=foreground")

    unbroken = tiny_team.submit(tiny_job("unbroken", "grpo", **settings))
    finishes(unbroken)
    assert_same_training(soaked, bucket.download(unbroken, tmp_path), STEPS)
