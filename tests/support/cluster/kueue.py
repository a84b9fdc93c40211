"""A stand-in for Kueue's controller: its pod integration, in the order of Kueue 0.19's reconciler.

It has one flavor for a queue, preemption by priority within a queue, and the two time limits. It has no cohorts,
admission checks or topologies. `python -m tests.support.cluster.kueue FOLDER` runs it against KUBECONFIG.
"""

import base64
import json
import ssl
import sys
import threading
import time
from collections import Counter, defaultdict
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import trustme
from kubernetes.utils.quantity import parse_quantity

from rljob_api.status import format_time, parse_time
from rljob_operator.kube.client import Kube
from rljob_operator.kube.errors import ApiError
from rljob_operator.kube.kinds import PODS, Kind

GROUP = "kueue.x-k8s.io"
API_VERSION = f"{GROUP}/v1beta2"
READY_SECONDS = 60  # its waitForPodsReady.timeout
SCOPES = {"Workload": "Namespaced", "LocalQueue": "Namespaced", "ClusterQueue": "Cluster", "ResourceFlavor": "Cluster"}
WORKLOADS, LOCAL_QUEUES, CLUSTER_QUEUES, _ = (Kind(API_VERSION, f"{kind.lower()}s") for kind in SCOPES)
WEBHOOK = "kueue-stand-in"
_FINALIZER, _QUEUE = f"{GROUP}/managed", f"{GROUP}/queue-name"


class Webhook(BaseHTTPRequestHandler):
    def do_POST(self):
        review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        marks = {"/metadata/finalizers": [_FINALIZER], "/spec/schedulingGates": [{"name": f"{GROUP}/admission"}]}
        patch = json.dumps([{"op": "add", "path": path, "value": value} for path, value in marks.items()])
        response = {"uid": review.pop("request")["uid"], "allowed": True, "patchType": "JSONPatch"}
        review["response"] = response | {"patch": base64.b64encode(patch.encode()).decode()}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(review).encode())


def install(kube, folder):
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    version = {"name": "v1beta2", "served": True, "storage": True, "schema": schema}
    objects = []
    for kind, scope in SCOPES.items():
        names = {"kind": kind, "plural": f"{kind.lower()}s"}
        spec = {"group": GROUP, "scope": scope, "names": names, "versions": [version]}
        definition = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "spec": spec}
        objects.append(definition | {"metadata": {"name": f"{names['plural']}.{GROUP}"}})
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    server = ThreadingHTTPServer(("127.0.0.1", 0), Webhook)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    bundle = base64.b64encode(authority.cert_pem.bytes()).decode()
    hook = {
        "name": f"pods.{GROUP}",
        "clientConfig": {"url": f"https://127.0.0.1:{server.server_port}/", "caBundle": bundle},
        "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}],
        "objectSelector": {"matchExpressions": [{"key": _QUEUE, "operator": "Exists"}]},
        "sideEffects": "None",
        "admissionReviewVersions": ["v1"],
    }
    configuration = {"apiVersion": "admissionregistration.k8s.io/v1", "kind": "MutatingWebhookConfiguration"}
    for each in (*objects, configuration | {"metadata": {"name": WEBHOOK}, "webhooks": [hook]}):
        kube.request("PATCH", Kind.of(each).path(None, each["metadata"]["name"]), each, fieldManager=WEBHOOK)
    time.sleep(2)  # the API server does not tell when a webhook is in force
    (folder / "ready").touch()


def is_deleted(body):
    return "deletionTimestamp" in body["metadata"]


def is_over(pod):
    return pod["status"]["phase"] in ("Succeeded", "Failed")


def holding(body, kind):
    conditions = body.get("status", {}).get("conditions", ())
    return next((each for each in conditions if (each["type"], each["status"]) == (kind, "True")), None)


def needs_of(workload):
    needs = Counter()
    for pod_set in workload["spec"]["podSets"]:
        for container in pod_set["template"]["spec"]["containers"]:
            requests = container.get("resources", {}).get("requests", {})
            needs.update({name: parse_quantity(amount) * pod_set["count"] for name, amount in requests.items()})
    return needs


class Controller:
    def __init__(self, kube):
        self._kube = kube

    def turn(self):
        groups = defaultdict(list)
        for pod in self._kube.get(PODS.path(None), labelSelector=_QUEUE)["items"]:
            metadata = pod["metadata"]
            alone = f"pod-{metadata['name']}-{metadata['uid'][:5]}"
            groups[metadata["namespace"], metadata["labels"].get(f"{GROUP}/pod-group-name", alone)].append(pod)
        workloads = self._by_name(WORKLOADS)
        for key in groups.keys() | workloads.keys():
            with suppress(ApiError):  # something changed meanwhile
                self._reconcile(key, groups[key], workloads.get(key))
        with suppress(ApiError):
            self._schedule()

    def _by_name(self, kind):
        items = self._kube.get(kind.path(None))["items"]
        return {(each["metadata"].get("namespace"), each["metadata"]["name"]): each for each in items}

    def _reconcile(self, key, pods, workload):
        grouped = any(f"{GROUP}/pod-group-name" in pod["metadata"]["labels"] for pod in pods)
        if not pods or (not grouped and is_deleted(pods[0])):
            self._finish(pods, workload)
            return
        marks = pods[0]["metadata"].get("annotations", {})
        size = int(marks.get(f"{GROUP}/pod-group-total-count", 1))
        may_end = not grouped or marks.get(f"{GROUP}/retriable-in-group") == "false"
        if workload and is_deleted(workload) and not holding(workload, "Finished"):
            self._stop([pod for pod in pods if not is_deleted(pod)], "WorkloadDeleted", "Workload is deleted")
            self._finish(pods, workload)
        elif (workload and holding(workload, "Finished")) or (may_end and all(map(is_over, pods))):
            self._finish(pods, workload)
        elif workload is None:
            self._compose(key, pods, size)
        elif evicted := holding(workload, "Evicted"):
            started = [p for p in pods if not (is_deleted(p) or is_over(p) or p["spec"].get("schedulingGates"))]
            self._stop(started, f"WorkloadEvictedDueTo{evicted['reason']}", evicted["message"])
            if not any(pod["status"]["phase"] == "Running" for pod in pods):
                for kind in ("QuotaReserved", "Admitted"):
                    self._set(workload, kind, "Pending", evicted["message"], holds=False)
        elif admitted := holding(workload, "Admitted"):
            self._run(key, pods, workload, time.time() - parse_time(admitted["lastTransitionTime"]))

    def _compose(self, key, pods, size):
        lost = [p for p in pods if p["status"]["phase"] == "Failed" or (is_deleted(p) and "nodeName" not in p["spec"])]
        self._finish(lost, None)
        if len(pods) - len(lost) < size:
            return
        first = pods[0]["metadata"]
        owners = [{"apiVersion": "v1", "kind": "Pod"} | {k: p["metadata"][k] for k in ("name", "uid")} for p in pods]
        metadata = {"name": key[1], "labels": {f"{GROUP}/job-uid": first["uid"]}, "ownerReferences": owners}
        spec = {
            "queueName": first["labels"][_QUEUE],
            "priority": pods[0]["spec"].get("priority", 0),
            "podSets": [{"name": "main", "count": size, "template": {"spec": pods[0]["spec"]}}],
        }
        metadata["finalizers"] = [f"{GROUP}/resource-in-use"]
        body = {"apiVersion": API_VERSION, "kind": "Workload", "metadata": metadata, "spec": spec}
        self._kube.request("POST", WORKLOADS.path(key[0]), body)

    def _run(self, key, pods, workload, seconds):
        for pod in pods:
            if pod["spec"].get("schedulingGates"):
                self._patch(PODS, pod, {"spec": {"schedulingGates": None}})
        if all(holding(pod, "Ready") for pod in pods):
            self._set(workload, "PodsReady", "Started", "All pods reached readiness")
        if workload["spec"].get("active") is False:
            self._set(workload, "Evicted", "Deactivated", "The workload is deactivated")
        elif seconds > int(pods[0]["metadata"]["labels"].get(f"{GROUP}/max-exec-time-seconds", 1 << 31)):
            message = "The workload is deactivated due to exceeding the maximum execution time"
            self._set(workload, "Evicted", "DeactivatedDueToMaximumExecutionTimeExceeded", message)
        elif seconds > READY_SECONDS and not holding(workload, "PodsReady"):
            self._set(workload, "Evicted", "PodsReadyTimeout", f"Exceeded the PodsReady timeout {'/'.join(key)}")

    def _schedule(self):
        local, shared = self._by_name(LOCAL_QUEUES), self._by_name(CLUSTER_QUEUES)
        queues = defaultdict(list)
        for (namespace, _), workload in self._by_name(WORKLOADS).items():
            name = workload["spec"]["queueName"]
            if (namespace, name) not in local:
                self._set(workload, "QuotaReserved", "Misconfigured", f"LocalQueue {name} doesn't exist", holds=False)
            elif not holding(workload, "Finished"):
                queues[local[namespace, name]["spec"]["clusterQueue"]].append(workload)
        for name, workloads in queues.items():
            workloads.sort(key=lambda each: (-each["spec"]["priority"], each["metadata"]["creationTimestamp"]))
            for workload in workloads if (None, name) in shared else ():
                if not (holding(workload, "QuotaReserved") or holding(workload, "Evicted")):
                    admitted = [each for each in workloads if holding(each, "QuotaReserved")]
                    self._admit(workload, shared[None, name]["spec"], admitted)

    def _admit(self, workload, queue, admitted):
        flavor = queue["resourceGroups"][0]["flavors"][0]
        quotas = {each["name"]: parse_quantity(each["nominalQuota"]) for each in flavor["resources"]}

        def lack_beside(others):
            for name, need in needs_of(workload).items():
                if name not in quotas:
                    return f"resource {name} unavailable in ClusterQueue"
                if (more := need + sum(needs_of(each)[name] for each in others) - quotas[name]) > 0:
                    return f"insufficient unused quota for {name} in flavor {flavor['name']}, {more} more needed"
            return None

        if not (lack := lack_beside(admitted)):
            self._set(workload, "QuotaReserved", "QuotaReserved", "Quota reserved")
            self._set(workload, "Admitted", "Admitted", "The workload is admitted")
            return
        self._set(workload, "QuotaReserved", "Pending", f"couldn't assign flavors to pod set main: {lack}", holds=False)
        lower = [each for each in admitted if each["spec"]["priority"] < workload["spec"]["priority"]]
        preempts = queue.get("preemption", {}).get("withinClusterQueue") == "LowerPriority"
        if preempts and not lack_beside([each for each in admitted if each not in lower]):
            self._set(lower[-1], "Evicted", "Preempted", "Preempted to accommodate a workload")

    def _stop(self, pods, reason, message):
        for pod in pods:
            target = {"type": "TerminationTarget", "status": "True", "reason": reason, "message": message}
            conditions = [
                *pod["status"].get("conditions", ()),
                target | {"lastTransitionTime": format_time(time.time())},
            ]
            self._patch(PODS, pod, {"status": {"conditions": conditions}}, "status")
            self._kube.request("DELETE", PODS.path(pod["metadata"]["namespace"], pod["metadata"]["name"]))

    def _finish(self, pods, workload):
        if workload:
            self._set(workload, "Finished", "Finished", "The pods have ended.")
        for kind, body in (*((PODS, pod) for pod in pods), (WORKLOADS, workload)):
            if body and body["metadata"].get("finalizers"):
                self._patch(kind, body, {"metadata": {"finalizers": None}})

    def _set(self, workload, kind, reason, message, holds=True):
        new = {"type": kind, "status": str(holds), "reason": reason, "message": message}
        conditions = workload.get("status", {}).get("conditions", [])
        if not any(new.items() <= each.items() for each in conditions):
            others = [each for each in conditions if each["type"] != kind]
            status = {"conditions": [*others, new | {"lastTransitionTime": format_time(time.time())}]}
            self._patch(WORKLOADS, workload, {"status": status})

    def _patch(self, kind, body, change, *part):
        metadata = body["metadata"]
        change["metadata"] = change.get("metadata", {}) | {"resourceVersion": metadata["resourceVersion"]}
        body.update(self._kube.request("PATCH", kind.path(metadata["namespace"], metadata["name"], *part), change))


if __name__ == "__main__":
    install(kube := Kube.from_kubeconfig(), Path(sys.argv[1]))
    while True:
        Controller(kube).turn()
        time.sleep(0.5)
