"""Runs a namespace's trainer pods as real worker processes, for an API server that has no node."""

import base64
import os
import random
import signal
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rljob_api import protocol
from rljob_api.protocol import Assignment, Outcome
from rljob_operator.kube.kinds import CONFIG_MAPS, PODS, SECRETS
from tests.operator import kubelet
from tests.operator.team import Refused
from tests.support.cluster.waiting import wait_for
from tests.support.jobs import ForkedWorker

RUN_ME = {"test.rljob.dev/run": "true"}


@dataclass
class Running:
    process: ForkedWorker
    folder: Path
    told_to_stop: bool = False
    reported: bool = False


class ProcessPods:
    """It runs the pods labelled RUN_ME, and moves on only inside `until`. The workers run all the time."""

    def __init__(self, team, folder):
        self.team, self.storage, self._folder = team, folder / "storage", folder
        self.running = {}

    def until(self, condition, what):
        try:
            return wait_for(lambda: self._tick() or condition(), what, timeout=600)
        except TimeoutError as error:
            logs = "\n".join(log.read_text()[-3000:] for log in self._folder.glob("*/log"))
            raise AssertionError(f"{error}\n{logs}") from None

    def close(self):
        for pod in self.running.values():
            pod.process.send_signal(signal.SIGKILL)
            pod.process.wait()

    def _tick(self):
        for pod in self.team.request("GET", PODS, query=f"labelSelector={next(iter(RUN_ME))}")["items"]:
            name = pod["metadata"]["name"]
            with suppress(Refused):  # the pod went meanwhile
                if name in self.running:
                    self._observe(name, self.running[name], "deletionTimestamp" in pod["metadata"])
                else:
                    self._start(name, pod["spec"])

    def _observe(self, name, pod, deleted):
        if pod.process.poll() is None:
            if deleted and not pod.told_to_stop:
                pod.told_to_stop = True
                pod.process.send_signal(signal.SIGTERM)
        elif not pod.reported:
            pod.reported, status = True, kubelet.ended(time.time())
            if (pod.folder / "outcome").exists():
                words = (pod.folder / "outcome").read_text()
                status = kubelet.ended(time.time(), Outcome.model_validate_json(words).ending)
                status["containerStatuses"][0]["state"]["terminated"]["message"] = words
            status["containerStatuses"][0]["state"]["running"] = None
            self.team.set_status(name, status)
        elif deleted:
            self.team.request("DELETE", PODS, name, {"gracePeriodSeconds": 0})

    def _start(self, name, spec):
        folder, address = self._folder / name, "127." + ".".join(str(random.randint(1, 254)) for _ in range(3))
        volumes = {volume["name"]: volume for volume in spec["volumes"]}
        (folder / "work").mkdir(parents=True)
        for source in volumes["files"].get("projected", {}).get("sources", ()):
            for key, content in files_of(self.team.request("GET", CONFIG_MAPS, source["configMap"]["name"])).items():
                (folder / "work" / key).write_bytes(content)
        secret = self.team.request("GET", SECRETS, volumes["rljob-spec"]["secret"]["secretName"])["data"]
        environment = dict(os.environ)
        for variable in spec["containers"][0]["env"]:
            key = variable.get("valueFrom", {}).get("secretKeyRef", {}).get("key")
            environment[variable["name"]] = base64.b64decode(secret[key]).decode() if key else variable.get("value", "")
        in_pod = Assignment.model_validate_json(environment[protocol.ASSIGNMENT_VARIABLE])
        (folder / "spec").write_bytes(base64.b64decode(secret[Path(in_pod.spec_file).name]))
        here = {
            "spec_file": str(folder / "spec"),
            "output": in_pod.output.replace("/storage", str(self.storage), 1),
            "scratch": str(folder / "scratch"),
            "outcome_file": str(folder / "outcome"),
            "host": address,
            "advertised_host": address,
            "threads": 1,
        }
        environment[protocol.ASSIGNMENT_VARIABLE] = in_pod.model_copy(update=here).model_dump_json()
        with (folder / "log").open("wb") as log:
            self.running[name] = Running(ForkedWorker(environment, folder / "work", log), folder)
        self.team.run(name, address=address)


def files_of(config_map):
    binary = {key: base64.b64decode(text) for key, text in config_map.get("binaryData", {}).items()}
    return binary | {key: text.encode() for key, text in config_map.get("data", {}).items()}
