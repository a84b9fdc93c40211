"""The objects that all of a job's pods share."""

import hashlib
import json

from rljob_api.protocol import HTTP_PORT
from rljob_operator.jobs.config import Config
from rljob_operator.jobs.job import Job
from rljob_operator.jobs.names import ROLE_LABEL, Names
from rljob_operator.jobs.objects.storage import Mounts, output_uri
from rljob_operator.jobs.tokens import full_token, read_token
from rljob_operator.kube.kinds import Object

SPEC_KEY = "spec.json"
TOKEN_KEY = "token"
READ_TOKEN_KEY = "read-token"


def network_policies(job: Job, config: Config) -> list[Object]:
    policy = config.network_policy
    return [_network_policy(job.names, policy.readers)] if policy.enabled else []


def services(job: Job) -> list[Object]:
    """Made when a pod has a node: Kubernetes matches every new pod against every Service of its namespace."""
    names, objects = job.names, []
    if job.plan.trainer_pods > 1:
        # Trainers look each other up before they are ready.
        objects.append(_service(names, names.stem, "trainer", publish_unready=True))
    if job.plan.generation and job.plan.generation.decoupled:
        objects.append(_service(names, names.servers, "generation", publish_unready=False))
    return objects


def pinned_files(names: Names, index: int, source: Object) -> Object:
    """A copy of one of `files` that nobody can change."""
    metadata = names.metadata(names.files(index))
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "immutable": True, **_content(source)}


def files_digest(config_map: Object) -> str:
    return hashlib.sha256(json.dumps(_content(config_map), sort_keys=True).encode()).hexdigest()


def _content(config_map: Object) -> Object:
    return {section: config_map[section] for section in ("data", "binaryData") if section in config_map}


def secret(job: Job, key: bytes) -> Object:
    spec = job.spec.as_written()
    # Only the operator reads it, and a job may be pinned to an image that does not know it.
    spec.pop("forgiveFailuresAfterCheckpoint", None)
    if job.spec.resume_from:
        spec["resumeFrom"]["path"] = Mounts(output_uri(job)).path(job.spec.resume_from.path)
    content = {
        SPEC_KEY: json.dumps(spec),
        TOKEN_KEY: full_token(key, job.uid),
        READ_TOKEN_KEY: read_token(key, job.uid),
    }
    metadata = job.names.metadata(job.secret_name)
    return {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "immutable": True, "stringData": content}


def _service(names: Names, name: str, role: str, publish_unready: bool) -> Object:
    spec = {
        "clusterIP": "None",
        "selector": {**names.labels, ROLE_LABEL: role},
        "publishNotReadyAddresses": publish_unready,
        "ports": [{"name": "http", "port": HTTP_PORT, "targetPort": HTTP_PORT, "protocol": "TCP"}],
    }
    return {"apiVersion": "v1", "kind": "Service", "metadata": names.metadata(name), "spec": spec}


def _network_policy(names: Names, readers: list[Object]) -> Object:
    """torch's rendezvous and collectives have no authentication, and use ports of their own choosing."""
    own_pods = {"matchLabels": names.labels}
    ingress: list[Object] = [{"from": [{"podSelector": own_pods}]}]
    # An empty `from` would admit everyone.
    ingress += [{"from": readers, "ports": [{"port": HTTP_PORT, "protocol": "TCP"}]}] if readers else []
    return {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": names.metadata(names.stem),
        "spec": {"podSelector": own_pods, "policyTypes": ["Ingress"], "ingress": ingress},
    }
