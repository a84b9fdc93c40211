"""The chart, installed with the images that the tests built."""

import json
from pathlib import Path

from tests.support.cluster.client import Cluster
from tests.support.cluster.images import ROOT

NAME = "rljob-e2e"
MODEL_CACHE = "model-cache"


class Release:
    def __init__(
        self,
        cluster: Cluster,
        namespace: str,
        operator_image: str,
        worker_image: str,
        chart: Path = ROOT / "charts/rljob",
    ) -> None:
        self.cluster, self.namespace, self.worker_image = cluster, namespace, worker_image
        self.operator_image, self._chart = operator_image, chart
        self._values = {
            "operator": {"image": _image(operator_image)},
            "worker": {
                "image": _image(worker_image),
                "accelerator": "cpu",
                # One thread a device, as many pods may share few cores.
                "resourcesPerDevice": {"requests": {"cpu": "100m"}},
                "modelCache": {"claimName": MODEL_CACHE},
                "storage": {"size": "5Gi"},
                "env": [{"name": "HF_HUB_OFFLINE", "value": "1"}],
            },
        }

    def install(self) -> None:
        self._helm("install")

    def upgrade(self, *options: str) -> None:
        self._helm("upgrade", *options)

    def uninstall(self) -> None:
        self.cluster.helm("uninstall", NAME, "-n", self.namespace, "--ignore-not-found")

    def operator_pods(self) -> list[dict]:
        selector = "app.kubernetes.io/component=operator"
        return self.cluster.get("pods", "-l", selector, namespace=self.namespace)["items"]

    def logs(self) -> str:
        selector = f"app.kubernetes.io/instance={NAME}"
        return self.cluster.kubectl("logs", "-n", self.namespace, "-l", selector, "--tail=-1", check=False).stdout

    def _helm(self, verb: str, *options: str) -> None:
        # The CRD outlives a release, so an earlier run's may be there.
        fixed = ("-n", self.namespace, "--values=-", "--take-ownership", "--wait", "--timeout=9m")
        self.cluster.helm(verb, NAME, self._chart, *fixed, *options, input=json.dumps(self._values))


def _image(image: str) -> dict[str, str]:
    repository, _, tag = image.rpartition(":")
    return {"repository": repository, "tag": tag}
