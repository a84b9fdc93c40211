"""A short-lived pod, through which this machine reads or writes a claim."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rljob_operator.jobs.history import Json
from rljob_operator.kube.client import Kube
from rljob_operator.kube.errors import ApiError
from rljob_operator.kube.kinds import PODS

START_SECONDS = 900


@contextmanager
def running(kube: Kube, pod: Json) -> Iterator[str]:
    """Its name. One that a killed command has left behind is taken over. Raises OSError."""
    namespace, deadline = pod["metadata"]["namespace"], time.monotonic() + START_SECONDS
    try:
        name = kube.request("POST", PODS.path(namespace), pod)["metadata"]["name"]
    except ApiError as error:
        if error.status != 409 or not (name := pod["metadata"].get("name")):
            raise
    route = PODS.path(namespace, name)
    try:
        while (status := kube.get(route)["status"])["phase"] != "Running":
            if status["phase"] != "Pending" or time.monotonic() > deadline:
                details = [*status.get("conditions", ()), status]
                details += [each["state"].get("waiting", {}) for each in status.get("containerStatuses", ())]
                why = " ".join(filter(None, (detail.get("message") for detail in details)))
                raise OSError(f"the pod that was to mount the claim is {status['phase']}. {why}")
            time.sleep(0.5)
        yield name
    finally:
        with suppress(ApiError):
            kube.request("DELETE", route)
