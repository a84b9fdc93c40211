"""kubectl and helm, pointed at one cluster."""

import json
import os
import subprocess
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from tests.support.cluster.programs import program

Completed = subprocess.CompletedProcess[str]


class CommandError(AssertionError):
    """A command ended with an error. The message holds all that it printed."""


def run(
    *command: object,
    input: str | None = None,
    check: bool = True,
    timeout: float = 600,
    env: dict[str, str] | None = None,
) -> Completed:
    """Run a command and capture its output. `env` adds to this process's environment."""
    words = [str(word) for word in command]
    result = subprocess.run(
        words,
        input=input or "",
        capture_output=True,
        text=True,
        errors="replace",
        timeout=timeout,
        env=os.environ | (env or {}),
        check=False,
    )
    if check and result.returncode:
        raise CommandError(f"{' '.join(words)} ended with {result.returncode}:\n{result.stdout}{result.stderr}")
    return result


class Cluster:
    """A cluster as its administrator sees it. Options are those of `run`."""

    def __init__(self, kubeconfig: Path, enter: Sequence[str] = ()) -> None:
        """`enter` goes before each command, to reach a cluster with a network of its own."""
        self.kubeconfig = kubeconfig
        self.enter = enter

    def run(self, *command: object, **options: Any) -> Completed:
        """Run any program that finds its cluster through KUBECONFIG."""
        env = {
            "KUBECONFIG": str(self.kubeconfig),
            # kubectl files its cache by address, which a later server may be given again.
            "KUBECACHEDIR": str(self.kubeconfig.parent / "kubectl-cache"),
        }
        return run(*self.enter, *command, env=env | options.pop("env", {}), **options)

    def kubectl(self, *arguments: object, **options: Any) -> Completed:
        return self.run(program("kubectl"), *arguments, **options)

    def helm(self, *arguments: object, **options: Any) -> Completed:
        return self.run(program("helm"), *arguments, **options)

    def apply(self, *objects: dict[str, Any], namespace: str = "", **options: Any) -> Completed:
        text = yaml.safe_dump_all(objects)
        return self.kubectl("apply", f"--namespace={namespace}", "-f-", input=text, **options)

    def get(self, *arguments: object, namespace: str = "") -> Any:
        """What `kubectl get` prints, parsed: one object, or a list under `items`."""
        return json.loads(self.kubectl("get", f"--namespace={namespace}", *arguments, "-ojson").stdout)

    def new_namespace(self, labels: dict[str, str] | None = None) -> str:
        """A namespace that takes pods at once: it has its default service account already."""
        name = f"test-{uuid.uuid4().hex[:8]}"
        self.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}})
        self.kubectl("wait", "-n", name, "--for=create", "serviceaccount/default", "--timeout=2m")
        return name

    def token_for(self, namespace: str, service_account: str) -> str:
        arguments = ("create", "token", "-n", namespace, service_account, "--duration=24h")
        return self.kubectl(*arguments).stdout.strip()

    def kubeconfig_for(self, namespace: str, service_account: str) -> Path:
        """A kubeconfig with exactly the rights of an existing service account."""
        config = yaml.safe_load(self.kubeconfig.read_text())
        config["users"][0]["user"] = {"token": self.token_for(namespace, service_account)}
        config["contexts"][0]["context"]["namespace"] = namespace
        path = self.kubeconfig.with_name(f"{namespace}.{service_account}.kubeconfig")
        path.write_text(yaml.safe_dump(config))
        return path
