"""A real control plane without a node: etcd, the API server and the controller manager."""

import base64
import secrets
import ssl
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import yaml

from tests.support.cluster.client import Cluster
from tests.support.cluster.network import SERVICE_RANGE, with_port
from tests.support.cluster.processes import Servers, free_ports

# Without a kubelet, these would remove the pods that a test has bound to an imagined node.
_NODE_CONTROLLERS = ("pod-garbage-collector", "node-lifecycle", "taint-eviction")


class ApiServer(Cluster):
    """Needs no root. RBAC is enforced, and service account tokens work.

    Pods are stored but never run, so a test writes their status itself.
    """

    def __init__(self, folder: Path, node_address: str | None = None) -> None:
        """It listens on loopback, or on `node_address` when a kubelet is going to join."""
        super().__init__(folder / "kubeconfig")
        self.folder = folder
        self.servers = Servers(folder)
        self.token = secrets.token_hex(16)
        self.ca_file = folder / "ca.crt"
        self._has_node = node_address is not None
        self._address = node_address or "127.0.0.1"
        self._port, self._etcd_port, self._etcd_peer_port = free_ports(3)
        self.url = f"https://{with_port(self._address, self._port)}"

    def __enter__(self) -> "ApiServer":
        try:
            self._write_credentials()
            self._start_etcd()
            self.start()
            self._start_controllers()
        except BaseException:
            self.servers.kill_all()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        self.servers.kill_all()

    def start(self) -> None:
        """Start the API server, or start it again with the same address and objects."""
        self.servers.start(
            "kube-apiserver",
            etcd_servers=f"http://127.0.0.1:{self._etcd_port}",
            bind_address=self._address,
            advertise_address=self._address,
            secure_port=self._port,
            # A loopback address is not allowed in the endpoints of the `kubernetes` Service.
            endpoint_reconciler_type="lease" if self._has_node else "none",
            service_cluster_ip_range=SERVICE_RANGE,
            authorization_mode="RBAC",
            # As on OpenShift: setting blockOwnerDeletion takes a right of its own.
            enable_admission_plugins="OwnerReferencesPermissionEnforcement",
            token_auth_file=self.folder / "tokens.csv",
            tls_cert_file=self.folder / "server.crt",
            tls_private_key_file=self.folder / "server.key",
            kubelet_client_certificate=self.folder / "server.crt",
            kubelet_client_key=self.folder / "server.key",
            kubelet_preferred_address_types="InternalIP",
            service_account_issuer="https://kubernetes.default.svc",
            service_account_key_file=self.folder / "server.key",
            service_account_signing_key_file=self.folder / "server.key",
        )
        self.servers.wait_for(lambda: self.serves("/readyz"), "the API server")

    def stop(self) -> None:
        """Kill the API server. etcd keeps the objects."""
        self.servers.kill("kube-apiserver")

    @contextmanager
    def outage(self) -> Iterator[None]:
        self.stop()
        try:
            yield
        finally:
            self.start()

    def serves(self, path: str) -> bool:
        """Whether a GET succeeds. Far cheaper than starting kubectl."""
        context = ssl.create_default_context(cafile=self.ca_file)
        opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
        )
        opener.addheaders = [("Authorization", f"Bearer {self.token}")]
        try:
            opener.open(self.url + path, timeout=10).close()
        except OSError:
            return False
        return True

    def _write_credentials(self) -> None:
        import trustme  # a bare GPU machine runs tests without it

        authority = trustme.CA()
        service_address = str(SERVICE_RANGE[1])
        leaf = authority.issue_cert(
            self._address, service_address, "kubernetes.default.svc", common_name="kube-apiserver"
        )
        authority.cert_pem.write_to_path(self.ca_file)
        leaf.cert_chain_pems[0].write_to_path(self.folder / "server.crt")
        leaf.private_key_pem.write_to_path(self.folder / "server.key")
        (self.folder / "tokens.csv").write_text(f"{self.token},admin,admin,system:masters\n")
        cluster = {
            "server": self.url,
            "certificate-authority-data": base64.b64encode(authority.cert_pem.bytes()).decode(),
        }
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": self.token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self.kubeconfig.touch(mode=0o600)
        self.kubeconfig.write_text(yaml.safe_dump(config))

    def _start_etcd(self) -> None:
        clients = f"http://127.0.0.1:{self._etcd_port}"
        self.servers.start(
            "etcd",
            data_dir=self.folder / "etcd",
            listen_client_urls=clients,
            advertise_client_urls=clients,
            listen_peer_urls=f"http://127.0.0.1:{self._etcd_peer_port}",
            unsafe_no_fsync="true",
        )

    def _start_controllers(self) -> None:
        left_out = [] if self._has_node else [f"-{name}-controller" for name in _NODE_CONTROLLERS]
        self.servers.start(
            "kube-controller-manager",
            kubeconfig=self.kubeconfig,
            controllers=",".join(["*", *left_out]),
            root_ca_file=self.ca_file,
            service_account_private_key_file=self.folder / "server.key",
            leader_elect="false",
            secure_port=0,
            kube_api_qps=1000,
            kube_api_burst=1000,
        )
        account = "/api/v1/namespaces/default/serviceaccounts/default"
        self.servers.wait_for(lambda: self.serves(account), "the controller manager")
