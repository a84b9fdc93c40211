"""The pod through which `rljob submit` writes a job's bundle to its claim.

Only the operator knows the image, the user and the nodes that the trainer will have, so it describes the pod in a
ConfigMap. The command makes the pod from that, with its user's rights, and deletes it again.
"""

import json

from rljob_api.spec.pods import WORKER_CONTAINER
from rljob_operator.jobs.names import Names
from rljob_operator.kube.kinds import Object

POD_KEY = "pod.json"
CLAIM_MOUNT = "/storage"

_POD_SECONDS = 12 * 3600  # it ends by itself, should the command be killed
# With these it runs as the same user, and a claim that is bound to a zone is bound to one that the trainer can be in.
_LIKE_THE_TRAINER = ("securityContext", "imagePullSecrets", "tolerations", "nodeSelector")


def upload_name(names: Names) -> str:
    return f"{names.stem}-upload"


def claim_pod(names: Names, metadata: Object, like: Object, image: str | None, claim: str, read_only: bool) -> Object:
    """An idle pod with the claim at CLAIM_MOUNT. `like` is the spec of a trainer's pod."""
    resources = {"cpu": "100m", "memory": "128Mi"}
    container = {
        "name": WORKER_CONTAINER,
        "image": image,
        "imagePullPolicy": "IfNotPresent",
        "command": ["sleep", str(_POD_SECONDS)],
        "resources": {"requests": resources, "limits": resources | {"cpu": "1"}},
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        "volumeMounts": [{"name": "storage", "mountPath": CLAIM_MOUNT, "readOnly": read_only}],
    }
    spec = {key: like[key] for key in _LIKE_THE_TRAINER if key in like} | {
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "terminationGracePeriodSeconds": 0,
        "containers": [container],
        "volumes": [{"name": "storage", "persistentVolumeClaim": {"claimName": claim, "readOnly": read_only}}],
    }
    if nodes := like.get("affinity", {}).get("nodeAffinity"):
        spec["affinity"] = {"nodeAffinity": nodes}
    metadata = metadata | {"namespace": names.namespace, "ownerReferences": [names.reference]}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def upload_offer(names: Names, trainer: Object, image: str, claim: str) -> Object:
    pod = claim_pod(names, {"name": upload_name(names)}, trainer["spec"], image, claim, read_only=False)
    metadata = {"namespace": names.namespace, "name": upload_name(names), "ownerReferences": [names.reference]}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {POD_KEY: json.dumps(pod)}}
