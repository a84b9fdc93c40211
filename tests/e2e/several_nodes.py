"""A cluster of three nodes with an S3 server, and the ways to break a node."""

import sys
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest

from tests.e2e.team import PATIENCE_SECONDS, is_ready
from tests.e2e.tiny_jobs import metric, weights
from tests.support.cluster.network import address_of
from tests.support.cluster.node import Node, running_node
from tests.support.cluster.waiting import wait_for
from tests.support.object_storage import running_s3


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
        self.port = variables["AWS_ENDPOINT_URL"].rpartition(":")[2]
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


def until_usable(node):
    wait_for(lambda: not node.get("node", node.name)["spec"].get("taints"), node.name, PATIENCE_SECONDS, interval=1)


def assert_same_training(output, expected, steps):
    assert metric(output, "step") == list(range(1, steps + 1))
    assert metric(output, "reward") == metric(expected, "reward")
    found, wanted = weights(output), weights(expected)
    assert found.keys() == wanted.keys()
    for name in wanted:
        np.testing.assert_array_equal(found[name], wanted[name])
