"""The first process of a node. `running_node` starts it, as root, in namespaces of its own.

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

from tests.support.cluster.api_server import ApiServer
from tests.support.cluster.client import Cluster, run
from tests.support.cluster.network import BRIDGE, IPV6, POD_RANGE, POD_RANGES, address_of, link_commands
from tests.support.cluster.processes import Servers
from tests.support.cluster.waiting import wait_for

KUBELET_FOLDER = "/var/lib/kubelet"
DISK_BYTES = 512 << 20  # of each node but the first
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
    KUBELET_FOLDER,
    "/var/log/containers",
    "/var/log/pods",
)


def has_unified_cgroups() -> bool:
    return (CGROUPS / "cgroup.controllers").exists()


def cgroup_name(folder: Path) -> str:
    return f"rljob-node-{hashlib.sha256(bytes(folder)).hexdigest()[:8]}"


def ctr(folder: Path) -> list[str]:
    return ["ctr", f"--address={folder}/containerd.sock", "--namespace=k8s.io"]


def name_of(number: int) -> str:
    return f"node-{number}" if number else "node"


def main(folder: Path, number: int, first_folder: Path) -> None:
    socket.sethostname(name_of(number))
    _isolate_files(folder)
    _make_cgroup(cgroup_name(folder))
    _make_network(number)
    cluster, servers = Cluster(first_folder / "kubeconfig"), Servers(folder)
    if number:
        # A small disk of its own, which a test can fill.
        run("mount", "-t", "tmpfs", "-o", f"size={DISK_BYTES}", "tmpfs", KUBELET_FOLDER)
    else:
        servers = ApiServer(folder, node_address=address_of(0)).__enter__().servers
        _start_cluster_services(servers, cluster.kubeconfig, folder)
    _start_runtime(servers, folder, number)
    _start_kubelet(servers, folder, number, first_folder)
    taints = ("get", "node", name_of(number), "-ojsonpath={.metadata.name}{.spec.taints}")
    servers.wait_for(lambda: cluster.kubectl(*taints, check=False).stdout == name_of(number), "the node to take pods")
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


def _make_network(number: int) -> None:
    family = ("ipv6/conf/all/forwarding", "bridge/bridge-nf-call-ip6tables")
    for setting in family if IPV6 else ("ipv4/ip_forward", "bridge/bridge-nf-call-iptables"):
        Path("/proc/sys/net", setting).write_text("1")
    if IPV6:  # or each address could be used only after a second
        Path("/proc/sys/net/ipv6/conf/default/accept_dad").write_text("0")
    if number:
        wait_for(lambda: run("ip", "link", "show", BRIDGE, check=False).returncode == 0, "the node's link")
    else:
        # A bridge is down while it has no port, and takes its lowest port's address unless it has its own.
        links = f"""
            link add {BRIDGE} address 02:00:00:00:00:01 type bridge
            link add port master {BRIDGE} up type veth peer name nowhere
            link set nowhere up
        """
        run("ip", "-batch", "-", input=links.strip())
    run("ip", "-batch", "-", input=link_commands(number))


def _start_runtime(servers: Servers, folder: Path, number: int) -> None:
    everywhere = {"dst": "::/0" if IPV6 else "0.0.0.0/0"}
    bridge = {
        "type": "bridge",
        "isGateway": True,
        "hairpinMode": True,
        "ipam": {"type": "host-local", "subnet": str(POD_RANGES[number]), "routes": [everywhere]},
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
    servers.start("containerd", config=folder / "containerd.toml")
    servers.wait_for((folder / "containerd.sock").exists, "containerd")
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


def _start_kubelet(servers: Servers, folder: Path, number: int, first_folder: Path) -> None:
    kubeconfig = first_folder / "kubeconfig"
    kubelet = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": f"unix://{folder}/containerd.sock",
        "authentication": {"x509": {"clientCAFile": str(first_folder / "ca.crt")}},
        "authorization": {"mode": "AlwaysAllow"},
        "cgroupDriver": "cgroupfs",
        "cgroupRoot": f"/{cgroup_name(folder)}",
        "clusterDNS": [address_of(0)],
        "clusterDomain": "cluster.local",
        "resolvConf": "",
        "oomScoreAdj": 0,
        "failSwapOn": False,
        "volumePluginDir": f"{folder}/volume-plugins",
        # The host's disk may be nearly full, and a collected image could not be pulled again.
        "imageGCHighThresholdPercent": 100,
        "evictionHard": {"memory.available": "100Mi"} | ({"nodefs.available": "20%"} if number else {}),
        "evictionPressureTransitionPeriod": "5s",
    }
    (folder / "kubelet.json").write_text(json.dumps(kubelet))
    servers.start("kubelet", kubeconfig=kubeconfig, config=folder / "kubelet.json", node_ip=address_of(number))
    servers.start(
        "kube-proxy",
        kubeconfig=kubeconfig,
        cluster_cidr=POD_RANGE,
        oom_score_adj=0,
        conntrack_max_per_core=0,
    )


def _start_cluster_services(servers: Servers, kubeconfig: Path, folder: Path) -> None:
    (folder / "Corefile").write_text(f"""
        .:53 {{
            bind {address_of(0)}
            kubernetes cluster.local in-addr.arpa ip6.arpa {{
                kubeconfig {kubeconfig} test
            }}
        }}
    """)
    servers.start("kube-scheduler", kubeconfig=kubeconfig, leader_elect="false", secure_port=0)
    servers.start("coredns", conf=folder / "Corefile")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
