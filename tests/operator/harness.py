"""The real operator process, installed by the chart and holding exactly the chart's rights."""

import os
import signal
import subprocess
import sys
import urllib.request
import uuid
from contextlib import contextmanager
from pathlib import Path

import yaml

from rljob_operator.jobs.objects.overlay import overlay
from tests.support.cluster.processes import DIE_WITH_PARENT, free_ports
from tests.support.cluster.waiting import wait_for

ROOT = Path(__file__).parents[2]
CHART = ROOT / "charts" / "rljob"
RESTRICTED = {"pod-security.kubernetes.io/enforce": "restricted", "pod-security.kubernetes.io/warn": "restricted"}
_QUICK = {"installCRD": False, "operator": {"retrySeconds": 0.5}}


def install_crd(api_server):
    api_server.kubectl("apply", "-f", ROOT / "crds" / "rljobs.yaml")
    wait_for(lambda: api_server.serves("/apis/rljob.dev/v1alpha1/rljobs"), "the CRD")


class Release:
    """A `helm install` in a namespace of its own. With no node, its Deployment runs nothing."""

    def __init__(self, api_server, folder, values):
        self.folder, self.name = folder, f"rljob-{uuid.uuid4().hex[:6]}"
        self.namespace = api_server.new_namespace(RESTRICTED)
        values = overlay(_QUICK, values)
        if not values["installCRD"]:
            install_crd(api_server)
        (folder / "values.yaml").write_text(yaml.safe_dump(values))
        self.installed = api_server.helm(
            "install", self.name, CHART, "-n", self.namespace, "-f", folder / "values.yaml"
        )
        self.account = f"{self.name}-operator"
        config_map = api_server.get("configmap", self.account, namespace=self.namespace)
        self.config = yaml.safe_load(config_map["data"]["config.yaml"])
        self.kubeconfig = api_server.kubeconfig_for(self.namespace, self.account)


class Operator:
    """One replica."""

    def __init__(self, release, show_log=True):
        self.release, self._show_log = release, show_log
        (self.port,) = free_ports(1)
        self._config, self._log = (release.folder / f"operator-{self.port}.{end}" for end in ("yaml", "log"))
        self._config.write_text(yaml.safe_dump(release.config | {"port": self.port}))

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *error):
        self.kill()
        if self._show_log:
            print(self.log)

    def start(self):
        command = [sys.executable, "-m", "rljob_operator", "--config", self._config, "--host", "127.0.0.1"]
        environment = {"KUBECONFIG": str(self.release.kubeconfig), "PATH": "/usr/bin:/bin"}
        environment["PYTHONPATH"] = os.environ.get("PYTHONPATH", "")
        with self._log.open("ab") as log:
            self.process = subprocess.Popen([*DIE_WITH_PARENT, *command], env=environment, stdout=log, stderr=log)
        wait_for(lambda: self.get("/healthz"), "the operator")

    def kill(self, number=signal.SIGKILL):
        self.process.send_signal(number)
        return self.process.wait(120)

    @property
    def log(self):
        return self._log.read_text()

    @property
    def leads(self):
        return "\nrljob_leader 1" in (self.get("/metrics") or "")

    def get(self, route):
        """The reply's text, or None if there is no good one."""
        assert self.process.poll() is None, f"the operator has ended:\n{self.log}"
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(f"http://127.0.0.1:{self.port}{route}", timeout=30) as reply:
                return reply.read().decode()
        except OSError:
            return None


@contextmanager
def running_operator(api_server, folder, values, **options):
    """On a shared API server, confine it with `namespaces` in the values."""
    with Operator(Release(api_server, folder, values), **options) as operator:
        yield operator
