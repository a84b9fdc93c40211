"""A real cluster of one node or several that runs pods, without a container engine or an image registry.

`python -m tests.support.cluster.node FOLDER` keeps one up until it is interrupted.
"""

import os
import shutil
import signal
import subprocess
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.cluster import node_init
from tests.support.cluster.client import Cluster, run
from tests.support.cluster.images import ROOT
from tests.support.cluster.network import BRIDGE
from tests.support.cluster.processes import DIE_WITH_PARENT
from tests.support.cluster.programs import program, unavailable
from tests.support.cluster.waiting import wait_for

_FETCHED = ("etcd", "kube-apiserver", "kubelet", "kubectl", "coredns")
_INSTALLED = ("containerd", "ctr", "runc", "ip", "iptables", "conntrack", "unshare", "nsenter")
_NAMESPACES = ("--net", "--mount", "--pid", "--uts", "--ipc")
_SPARE_VOLUMES = 8


class Node(Cluster):
    """The running node whose state and logs are in `folder`."""

    def __init__(
        self, folder: Path, number: int = 0, first: "Node | None" = None, machine: "_Machine | None" = None
    ) -> None:
        self.folder, self.name, self._first = folder, node_init.name_of(number), first or self
        self._machine = machine
        super().__init__(self._first.folder / "kubeconfig", enter=["nsenter", f"--target={self._first.pid}", "--net"])

    @property
    def pid(self) -> int:
        return int((self.folder / "pid").read_text())

    @contextmanager
    def cut_off(self) -> Iterator[None]:
        """Its pods run on, and keep their volumes. Not for the first node."""
        self.run("ip", "link", "set", self.name, "nomaster")
        try:
            yield
        finally:
            self.run("ip", "link", "set", self.name, "master", BRIDGE)

    @contextmanager
    def short_of_disk(self) -> Iterator[None]:
        """Not for the first node."""
        inside, ballast = ("nsenter", f"--target={self.pid}", "--mount"), f"{node_init.KUBELET_FOLDER}/ballast"
        run(*inside, "fallocate", f"--length={node_init.DISK_BYTES * 85 // 100}", ballast)
        try:
            yield
        finally:
            run(*inside, "rm", ballast)

    @contextmanager
    def vanished(self) -> Iterator[None]:
        """All its processes end at once, and nobody is told. It boots again with its images. Not for the first node."""
        assert self._machine
        self._machine.stop()
        yield
        self._machine.start()

    def load(self, image: str) -> None:
        """Hand the node an image that buildah built."""
        ctr, archive = node_init.ctr(self.folder), self.folder / "image.tar"
        if image not in run(*ctr, "images", "list", "--quiet").stdout.split():
            run("buildah", "push", "--disable-compression", image, f"docker-archive:{archive}:{image}")
            run(*ctr, "images", "import", archive)
            archive.unlink()

    def stock_volumes(self) -> None:
        """Keep some volumes free for claims to bind to, as the node has no provisioner."""
        volumes = self.get("persistentvolumes")["items"]
        free = sum("claimRef" not in volume["spec"] for volume in volumes)
        if new := [self._new_volume() for _ in range(_SPARE_VOLUMES - free)]:
            self.apply(*new)

    def _new_volume(self) -> dict[str, object]:
        path = self.folder / "volumes" / f"volume-{uuid.uuid4().hex[:8]}"
        path.mkdir(parents=True)
        path.chmod(0o777)  # The kubelet applies no fsGroup to a host path.
        return {
            "apiVersion": "v1",
            "kind": "PersistentVolume",
            "metadata": {"name": path.name},
            "spec": {
                "capacity": {"storage": "10Ti"},
                "accessModes": ["ReadWriteOnce", "ReadWriteMany"],
                "hostPath": {"path": str(path)},
            },
        }


class _Machine:
    """The namespaces and processes of a node."""

    def __init__(self, folder: Path, number: int, first: Node | None) -> None:
        self._folder, self._number, self._first = folder, number, first

    def start(self) -> None:
        folder, first = self._folder, self._first
        cgroups = [] if node_init.has_unified_cgroups() else ["--cgroup"]
        unshare = ["unshare", *_NAMESPACES, *cgroups, "--fork", "--kill-child", "--mount-proc"]
        arguments = folder, str(self._number), first.folder if first else folder
        with (folder / "init.log").open("ab") as log:
            self._outer = outer = subprocess.Popen(
                [*DIE_WITH_PARENT, *unshare, sys.executable, "-m", node_init.__name__, *arguments],
                cwd=ROOT,
                env={k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        if first:
            _link(first, node_init.name_of(self._number), outer.pid)
        wait_for(lambda: (folder / "ready").exists() or outer.poll() is not None, "the node", 600)
        if outer.poll() is not None:
            raise RuntimeError(f"the node did not start:\n{(folder / 'init.log').read_text()}")
        (folder / "pid").write_text(str(outer.pid))

    def stop(self) -> None:
        """As a loss of power does."""
        self._outer.kill()
        self._outer.wait()
        if self._first:
            self._first.run("ip", "link", "delete", node_init.name_of(self._number), check=False)
        groups = f"*/{node_init.cgroup_name(self._folder)}*"
        remove = ("find", node_init.CGROUPS, "-depth", "-type", "d", "-path", groups, "-delete")
        # A group can go only when its last process has.
        wait_for(lambda: run(*remove, check=False).returncode == 0, "the node's pods to end")
        run("rm", "-rf", *(self._folder / name for name in ("ready", "containerd.sock", "cni", "root/run")))


@contextmanager
def running_node(folder: Path, number: int = 0, first: Node | None = None) -> Iterator[Node]:
    """Start a cluster's first node, or one of three more, in a new folder. Afterwards only the logs remain."""
    if reason := _obstacle():
        unavailable(f"this machine cannot run a node: {reason}; see docs/testing.md")
    for name in _FETCHED:  # There is no network inside.
        program(name)
    folder.mkdir(mode=0o700)
    machine = _Machine(folder, number, first)
    try:
        machine.start()
        yield Node(folder, number, first, machine)
    finally:
        machine.stop()
        if first:
            first.kubectl("delete", "node", node_init.name_of(number), "--ignore-not-found")
        for path in folder.iterdir():
            if path.is_dir():
                shutil.rmtree(path)


def _link(first: Node, name: str, pid: int) -> None:
    wait_for(lambda: not Path(f"/proc/{pid}/ns/net").samefile("/proc/self/ns/net"), "the node's network")
    first.run("ip", "link", "add", name, "master", BRIDGE, "up", "type", "veth", "peer", "name", BRIDGE, "netns", pid)


def _obstacle() -> str | None:
    if sys.platform != "linux" or os.geteuid() != 0:
        return "it needs root on Linux"
    missing = [name for name in _INSTALLED if not shutil.which(name)]
    missing += [str(path) for path in (node_init.BUSYBOX, node_init.CNI_PLUGINS) if not path.exists()]
    if missing:
        return f"it needs {', '.join(missing)}"
    if refusal := run("unshare", *_NAMESPACES, "--fork", "true", check=False).stderr:
        return refusal.strip()
    if node_init.has_unified_cgroups():
        offered, enabled = (
            set((node_init.CGROUPS / f"cgroup.{name}").read_text().split())
            for name in ("controllers", "subtree_control")
        )
        if off := ({"cpu", "cpuset", "hugetlb", "io", "memory", "pids"} & offered) - enabled:
            return f"enable {', '.join(sorted(off))} in {node_init.CGROUPS}/cgroup.subtree_control"
    return None


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), running_node(Path(sys.argv[1]).resolve()) as node:
        print(f"export RLJOB_E2E_NODE={node.folder}", flush=True)
        signal.pause()
