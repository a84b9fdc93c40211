"""Jobs on three nodes, which are drained, run short of disk, are cut off and vanish."""

import sys
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest

from tests.e2e.marks import SLOW
from tests.e2e.team import PATIENCE_SECONDS, is_ready, step_of
from tests.e2e.tiny_jobs import LINGER, metric, tiny_job, weights
from tests.support.cluster.network import address_of
from tests.support.cluster.node import Node, running_node
from tests.support.cluster.waiting import wait_for
from tests.support.object_storage import running_s3

pytestmark = SLOW
STEPS = 120
SETTINGS = {"steps": STEPS, "checkpoint": {"everySteps": 3}, "unresponsiveSeconds": 20, "backoffLimit": 4}


@pytest.fixture(scope="module")
def nodes(release, tmp_path_factory):
    """By name, those that join the first."""
    if not isinstance(first := release.cluster, Node):
        pytest.skip("it breaks nodes, so it needs a cluster of the tests' own")
    folder = tmp_path_factory.mktemp("nodes")
    with ExitStack() as stack:
        joined = [stack.enter_context(running_node(folder / str(number), number, first)) for number in (1, 2)]
        for node in joined:
            node.load(release.worker_image)
        yield {node.name: node for node in joined}


class Bucket:
    def __init__(self, cluster, variables):
        self._cluster, self._variables = cluster, variables
        self.settings = {
            "storage": {"uri": "s3://runs"},
            "env": [{"name": k, "value": v} for k, v in variables.items()],
        }

    def call(self, code, *arguments, check=True):
        code = f"import s3fs, sys; s3fs.S3FileSystem().{code}"
        return self._cluster.run(
            sys.executable, "-c", code, *arguments, env=self._variables | {"no_proxy": "*"}, check=check
        )

    def download(self, job, folder):
        self.call("get(*sys.argv[1:], recursive=True)", job.status["outputUri"], folder / job.name)
        return folder / job.name


@pytest.fixture(scope="module")
def bucket(release, nodes, tmp_path_factory):
    with running_s3(tmp_path_factory.mktemp("s3"), address_of(0), release.cluster.enter) as variables:
        bucket = Bucket(release.cluster, variables)
        wait_for(lambda: not bucket.call("mkdir('runs')", check=False).returncode, "the S3 server", 300, interval=2)
        yield bucket


def apart(role):
    term = {"labelSelector": {"matchLabels": {"rljob.dev/role": role}}, "topologyKey": "kubernetes.io/hostname"}
    affinity = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    return {"template": {"spec": {"affinity": affinity, "terminationGracePeriodSeconds": 20}}}


def nodes_of(job, role):
    return {pod["spec"]["nodeName"] for pod in job.pods(role) if is_ready(pod)}


@contextmanager
def drained(node):
    node.kubectl("drain", node.name, "--delete-emptydir-data", "--force", "--timeout=9m")
    yield
    node.kubectl("uncordon", node.name)


@contextmanager
def vanished(node):
    node.vanish()
    yield


def until_usable(node):
    wait_for(lambda: not node.get("node", node.name)["spec"].get("taints"), node.name, PATIENCE_SECONDS, interval=1)


def assert_same_training(output, expected):
    assert metric(output, "step") == list(range(1, STEPS + 1))
    assert metric(output, "reward") == metric(expected, "reward")
    found, wanted = weights(output), weights(expected)
    assert found.keys() == wanted.keys()
    for name in wanted:
        np.testing.assert_array_equal(found[name], wanted[name])


def test_a_trainer_that_trains_on_where_it_is_cut_off_never_writes_into_its_successors_output(
    nodes, tiny_team, tmp_path
):
    """Its volume stays in its reach all the while."""
    node = nodes["node-1"]
    there = {
        "weight": 100,
        "preference": {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node.name]}]},
    }
    trainer = {
        "template": {
            "spec": {"affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [there]}}}
        }
    }
    job = tiny_team.submit(tiny_job("zombie", "grpo", hooks=LINGER, trainer=trainer, **SETTINGS))
    undisturbed = tiny_team.submit(tiny_job("undisturbed", "grpo", **SETTINGS))
    last_seen = step_of(job.trains_on())
    assert nodes_of(job, "trainer") == {node.name}

    with node.cut_off():
        job.until("a second attempt", lambda status: status["attempt"] == 1 and status["phase"] == "Running")
        assert job.status["progress"]["step"] > last_seen + 6, "it goes on from what the first trained meanwhile"
        job.trains_on()
        logs = f"{node.folder}/root/var/log/pods"
        wait_for(lambda: not node.run("grep", "-rq", "has taken over", logs, check=False).returncode, "it to stop", 300)
    until_usable(node)
    job.hurry()
    assert job.succeeds()["restarts"] == 1
    undisturbed.succeeds()
    assert_same_training(job.download(tmp_path), undisturbed.download(tmp_path))


def test_a_job_on_several_nodes_survives_whatever_befalls_one(nodes, bucket, tiny_team, tmp_path):
    spread = {"trainer": apart("trainer") | {"devicesPerPod": 1}, "generation": apart("generation")}
    settings = SETTINGS | bucket.settings | {"allocation": "hf.d2+d2"}
    undisturbed = tiny_team.submit(tiny_job("undisturbed", "grpo", **settings))
    undisturbed.succeeds()
    expected = bucket.download(undisturbed, tmp_path)
    tiny_team.kubectl("delete", "rljob", undisturbed.name, "--cascade=foreground")

    job = tiny_team.submit(tiny_job("spread", "grpo", hooks=LINGER, **settings, **spread))
    for fault, counts in ((drained, 0), (Node.short_of_disk, 0), (Node.cut_off, 1), (vanished, 1)):
        job.until("both servers", lambda status: status["readyReplicas"] == 2)
        before = job.trains_on()
        assert len(nodes_of(job, "trainer")) == len(nodes_of(job, "generation")) == 2
        node = nodes[max(nodes_of(job, "trainer"))]
        with fault(node):
            job.until("a restart", lambda status, before=before: status["restarts"] > before["restarts"])
            assert job.trains_on()["failures"] == before["failures"] + counts, fault
            assert node.name not in nodes_of(job, "trainer")
        if fault is not vanished:
            until_usable(node)

    job.hurry()
    job.succeeds()
    assert_same_training(bucket.download(job, tmp_path), expected)
