"""The first process of a one-node cluster. `Node` starts it, as root, in namespaces of its own.

The network has no route out, the host's kernel settings stay as they are, and when this process
ends the kernel ends all the others.
"""

import hashlib
import io
import json
import os
import platform
import socket
import sys
import tarfile
from pathlib import Path

from tests.support.cluster.api_server import SERVICE_RANGE, ApiServer
from tests.support.cluster.client import run

ADDRESS = "192.0.2.1"
POD_RANGE = "198.51.100.0/24"
CGROUPS = Path("/sys/fs/cgroup")
BUSYBOX = Path("/bin/busybox")
CNI_PLUGINS = Path("/usr/lib/cni")
_PAUSE_IMAGE = "localhost/pause:1"
# The kubelet would set these on the host. It is shown files that hold them instead.
_KERNEL_SETTINGS = {"vm/overcommit_memory": 1, "kernel/panic": 10, "kernel/panic_on_oops": 1}
_PRIVATE_FOLDERS = (
    "/run/containerd",
    "/run/netns",
    "/var/lib/cni",
    "/var/lib/kubelet",
    "/var/log/containers",
    "/var/log/pods",
)


def has_unified_cgroups() -> bool:
    return (CGROUPS / "cgroup.controllers").exists()


def cgroup_name(folder: Path) -> str:
    return f"rljob-node-{hashlib.sha256(bytes(folder)).hexdigest()[:8]}"


def ctr(folder: Path) -> list[str]:
    return ["ctr", f"--address={folder}/containerd.sock", "--namespace=k8s.io"]


def main(folder: Path) -> None:
    socket.sethostname("node")
    _isolate_files(folder)
    _make_cgroup(cgroup_name(folder))
    _make_network()
    with ApiServer(folder, node_address=ADDRESS) as api:
        _start_runtime(api)
        _start_kubernetes(api)
        taints = ("get", "node", "node", "-ojsonpath={.metadata.name}{.spec.taints}")
        api.servers.wait_for(lambda: api.kubectl(*taints, check=False).stdout == "node", "the node to take pods")
        (folder / "ready").touch()
        while True:  # Orphaned container processes are ours to reap.
            os.wait()


def _isolate_files(folder: Path) -> None:
    run("mount", "--make-rshared", "/")
    for name, value in _KERNEL_SETTINGS.items():
        stand_in = folder / Path(name).name
        stand_in.write_text(f"{value}\n")
        run("mount", "--bind", stand_in, f"/proc/sys/{name}")
    for path in _PRIVATE_FOLDERS:
        run("mkdir", "-p", path, f"{folder}/root{path}")
        run("mount", "--bind", f"{folder}/root{path}", path)


def _make_cgroup(name: str) -> None:
    if has_unified_cgroups():
        # Here a group with processes cannot have children, so ours goes beside the caller's.
        (CGROUPS / name).mkdir()
        return
    # Mounted again in our cgroup namespace, the hierarchies begin at the caller's group and limits.
    run("mount", "-t", "tmpfs", "tmpfs", CGROUPS)
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        if controllers := line.split(":")[1]:
            hierarchy = CGROUPS / controllers.removeprefix("name=")
            hierarchy.mkdir()
            options = controllers.replace("name=", "none,name=")
            run("mount", "-t", "cgroup", "-o", options, "cgroup", hierarchy)
            (hierarchy / name).mkdir()
    for setting in ("cpuset.cpus", "cpuset.mems"):
        (CGROUPS / "cpuset" / name / setting).write_text((CGROUPS / "cpuset" / setting).read_text())


def _make_network() -> None:
    commands = f"""
        link set lo up
        link add node0 type veth peer name nowhere
        link set nowhere up
        link set node0 up
        address add {ADDRESS}/24 dev node0
        route add {SERVICE_RANGE} dev node0
    """
    run("ip", "-batch", "-", input=commands.strip())
    for setting in ("ipv4/ip_forward", "bridge/bridge-nf-call-iptables"):
        Path("/proc/sys/net", setting).write_text("1")


def _start_runtime(api: ApiServer) -> None:
    folder = api.folder
    bridge = {
        "type": "bridge",
        "isGateway": True,
        "hairpinMode": True,
        "ipam": {"type": "host-local", "subnet": POD_RANGE, "routes": [{"dst": "0.0.0.0/0"}]},
    }
    (folder / "cni").mkdir()
    (folder / "cni/pods.conflist").write_text(json.dumps({"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]}))
    (folder / "containerd.toml").write_text(f"""
        version = 2
        root = "{folder}/containerd"
        grpc.address = "{folder}/containerd.sock"
        disabled_plugins = ["io.containerd.internal.v1.opt"]
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "{_PAUSE_IMAGE}"
        restrict_oom_score_adj = true
        disable_apparmor = true
        disable_hugetlb_controller = true
        cni = {{ bin_dir = "{CNI_PLUGINS}", conf_dir = "{folder}/cni" }}
    """)
    api.servers.start("containerd", config=folder / "containerd.toml")
    api.servers.wait_for((folder / "containerd.sock").exists, "containerd")
    (folder / "pause.tar").write_bytes(_pause_image())
    run(*ctr(folder), "images", "import", folder / "pause.tar")


def _pause_image() -> bytes:
    """The image that holds a pod's namespaces open: busybox, asleep."""
    layer = _tar({"sleep": BUSYBOX.read_bytes()})
    config = {
        "os": "linux",
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "config": {"Entrypoint": ["/sleep", "2147483647"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [_PAUSE_IMAGE], "Layers": ["layer.tar"]}]
    documents = {"config.json": config, "manifest.json": manifest}
    return _tar({"layer.tar": layer} | {k: json.dumps(v).encode() for k, v in documents.items()})


def _tar(files: dict[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(content), 0o755
            archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


def _start_kubernetes(api: ApiServer) -> None:
    folder, kubeconfig = api.folder, api.kubeconfig
    kubelet = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": f"unix://{folder}/containerd.sock",
        "authentication": {"x509": {"clientCAFile": str(api.ca_file)}},
        "authorization": {"mode": "AlwaysAllow"},
        "cgroupDriver": "cgroupfs",
        "cgroupRoot": f"/{cgroup_name(folder)}",
        "clusterDNS": [ADDRESS],
        "clusterDomain": "cluster.local",
        "resolvConf": "",
        "oomScoreAdj": 0,
        "failSwapOn": False,
        "volumePluginDir": f"{folder}/volume-plugins",
        # The host's disk may be nearly full, and a collected image could not be pulled again.
        "imageGCHighThresholdPercent": 100,
        "evictionHard": {"memory.available": "100Mi"},
    }
    (folder / "kubelet.json").write_text(json.dumps(kubelet))
    (folder / "Corefile").write_text(f"""
        .:53 {{
            bind {ADDRESS}
            kubernetes cluster.local in-addr.arpa ip6.arpa {{
                kubeconfig {kubeconfig} test
            }}
        }}
    """)
    start = api.servers.start
    start("kube-scheduler", kubeconfig=kubeconfig, leader_elect="false", secure_port=0)
    start("kubelet", kubeconfig=kubeconfig, config=folder / "kubelet.json", node_ip=ADDRESS)
    start(
        "kube-proxy",
        kubeconfig=kubeconfig,
        cluster_cidr=POD_RANGE,
        oom_score_adj=0,
        conntrack_max_per_core=0,
    )
    start("coredns", conf=folder / "Corefile")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
