"""Where the tests run: on our own node, or on a cluster that the user names."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.cluster.client import Cluster
from tests.support.cluster.images import ROOT, builder
from tests.support.cluster.node import Node, running_node


class OwnNode:
    def __init__(self, node: Node) -> None:
        self.cluster = node

    def publish(self, name: str, dockerfile: Path, context: Path = ROOT, **arguments: str) -> str:
        image = builder("buildah").build(f"localhost/{name}", dockerfile, context, **arguments)
        self.cluster.load(image)
        return image

    def provide_storage(self) -> None:
        self.cluster.stock_volumes()


class NamedCluster:
    def __init__(self, kubeconfig: str, folder: Path) -> None:
        self.cluster = Cluster(folder / "kubeconfig")
        # A copy of one context, so that switching contexts during a run cannot move the tests elsewhere.
        context = os.environ.get("RLJOB_E2E_CONTEXT", "")
        view = ("config", "view", "--minify", "--flatten", f"--kubeconfig={kubeconfig}", f"--context={context}")
        self.cluster.kubeconfig.write_text(self.cluster.kubectl(*view).stdout)

    def publish(self, name: str, dockerfile: Path, context: Path = ROOT, **arguments: str) -> str:
        registry = os.environ.get("RLJOB_E2E_REGISTRY") or pytest.fail(
            "Set RLJOB_E2E_REGISTRY to a place that the cluster can pull images from."
        )
        tool = builder(os.environ.get("RLJOB_E2E_BUILDER", "docker"))
        image = tool.build(f"{registry}/{name}", dockerfile, context, **arguments)
        tool.push(image)
        return image

    def provide_storage(self) -> None:
        """Its default storage class does."""


Site = OwnNode | NamedCluster


@contextmanager
def chosen_site(folder: Path) -> Iterator[Site]:
    if kubeconfig := os.environ.get("RLJOB_E2E_KUBECONFIG"):
        yield NamedCluster(kubeconfig, folder)
    elif kept := os.environ.get("RLJOB_E2E_NODE"):
        yield OwnNode(Node(Path(kept)))
    else:
        with running_node(folder / "node") as node:
            yield OwnNode(node)
