"""A namespace at the restricted Pod Security level, and its jobs, as a user with kubectl sees them."""

import json
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tests.e2e.release import MODEL_CACHE, Release
from tests.support.cluster.client import Completed
from tests.support.cluster.waiting import wait_for

RESTRICTED = {"pod-security.kubernetes.io/enforce": "restricted"}
PATIENCE_SECONDS = 900
IN_POD = Path(__file__).with_name("in_pod")
_USER = 65532


class Team:
    def __init__(self, release: Release) -> None:
        self.cluster, self._image = release.cluster, release.worker_image
        self.namespace = self.cluster.new_namespace(RESTRICTED)
        self.add_claim(MODEL_CACHE)

    def kubectl(self, *arguments: object, **options: Any) -> Completed:
        return self.cluster.kubectl("-n", self.namespace, *arguments, **options)

    def get(self, *arguments: object) -> Any:
        return self.cluster.get(*arguments, namespace=self.namespace)

    def apply(self, *objects: dict) -> None:
        self.cluster.apply(*objects, namespace=self.namespace)

    def submit(self, manifest: dict) -> "Job":
        self.apply(manifest)
        return Job(self, manifest["metadata"]["name"])

    def add_claim(self, name: str) -> None:
        spec = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "5Gi"}}}
        self.apply({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": spec})

    def run_script(self, pod: str, script: str, *arguments: str, **options: Any) -> Completed:
        """Run one of in_pod/ in a pod."""
        code = (IN_POD / script).read_text()
        return self.kubectl("exec", "-i", pod, "--", "python", "-c", code, *arguments, **options)

    @contextmanager
    def mounted(self, claim: str) -> Iterator[str]:
        """The name of a pod that has the claim at /volume."""
        name = f"shell-{uuid.uuid4().hex[:6]}"
        container = {
            "name": "shell",
            "image": self._image,
            "command": ["sleep", "3600"],
            "volumeMounts": [{"name": "volume", "mountPath": "/volume"}],
            "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        }
        spec = {
            "containers": [container],
            "volumes": [{"name": "volume", "persistentVolumeClaim": {"claimName": claim}}],
            "securityContext": {"runAsNonRoot": True, "fsGroup": _USER, "seccompProfile": {"type": "RuntimeDefault"}},
            "terminationGracePeriodSeconds": 0,
        }
        self.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec})
        self.kubectl("wait", "--for=condition=Ready", f"pod/{name}", "--timeout=9m")
        yield name
        self.kubectl("delete", "pod", name)

    def download(self, uri: str, folder: Path) -> Path:
        """Copy an output folder, less its checkpoints, from its volume."""
        claim, _, path = uri.removeprefix("pvc://").partition("/")
        with self.mounted(claim) as pod:
            for name in self.kubectl("exec", pod, "--", "ls", f"/volume/{path}").stdout.split():
                if name != "checkpoints":
                    self.kubectl("cp", f"{pod}:/volume/{path}/{name}", folder / name)
        return folder

    def story(self) -> str:
        """What someone would look at after a failure."""
        commands = [
            ("get", "pods,pvc", "-owide"),
            ("get", "rljobs", "-ojsonpath={range .items[*]}{.metadata.name} {.status}{'\\n'}{end}"),
            ("events",),
            ("logs", "-l", "rljob.dev/job", "--prefix", "--tail=60", "--ignore-errors"),
        ]
        return "\n".join(self.kubectl(*command, check=False).stdout for command in commands)


class Job:
    def __init__(self, team: Team, name: str) -> None:
        self.team, self.name = team, name

    @property
    def status(self) -> dict:
        return self.team.get("rljob", self.name).get("status", {})

    def pods(self, role: str = "") -> list[dict]:
        selector = f"rljob.dev/job={self.name}" + (f",rljob.dev/role={role}" if role else "")
        return self.team.get("pods", "-l", selector)["items"]

    def ready_pods(self, role: str) -> list[str]:
        return [pod["metadata"]["name"] for pod in self.pods(role) if is_ready(pod)]

    def patch(self, **spec: Any) -> None:
        self.team.kubectl("patch", "rljob", self.name, "--type=merge", "-p", json.dumps({"spec": spec}))

    def until(self, what: str, condition: Callable[[dict], object]) -> dict:
        """Wait for a status that meets the condition. A job that has ended without it never will."""

        def met() -> dict | None:
            status = self.status
            if status and condition(status):
                return status
            assert status.get("phase") not in ("Succeeded", "Failed"), f"{self.name} ended before {what}: {status}"
            return None

        return wait_for(met, f"{self.name}: {what}", PATIENCE_SECONDS, interval=1.5)

    def trains_on(self, steps: int = 2) -> dict:
        """Wait until it is running and has taken further steps."""
        goal = step_of(self.until("training", lambda s: s["phase"] == "Running" and step_of(s))) + steps
        return self.until(f"step {goal}", lambda status: step_of(status) >= goal)

    def succeeds(self) -> dict:
        return self.until("success", lambda status: status["phase"] == "Succeeded")

    def hurry(self) -> None:
        """End the delays of the `linger` hook."""
        for pod in self.ready_pods("trainer"):
            self.team.kubectl("exec", pod, "--", "touch", "/tmp/hurry")

    def download(self, folder: Path) -> Path:
        return self.team.download(self.status["outputUri"], folder / self.name)


def step_of(status: dict) -> int:
    return status.get("progress", {}).get("step", 0)


def is_ready(pod: dict) -> bool:
    conditions = {condition["type"]: condition["status"] for condition in pod["status"].get("conditions", [])}
    return conditions.get("Ready") == "True" and "deletionTimestamp" not in pod["metadata"]


def read_lines(file: Path) -> list[dict]:
    return [json.loads(line) for line in file.read_text().splitlines()]
