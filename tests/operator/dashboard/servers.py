"""The dashboard as its users start it, and output folders for it to show."""

import http.client
import json
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass

from tests.support.cluster.processes import DIE_WITH_PARENT, free_ports
from tests.support.cluster.waiting import wait_for
from tests.support.manifests import grpo_with


@dataclass
class Dashboard:
    port: int

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}/"

    def request(self, path, body=None, token=None, **headers):
        """The reply, with its parsed JSON as `.data`. A header's `-` is written `_`."""
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        defaults = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {token}"} if token else {})
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=600)
        try:
            content = None if body is None else json.dumps(body)
            connection.request("POST" if content else "GET", path, content, defaults | headers)
            reply = connection.getresponse()
            reply.content = reply.read()
        finally:
            connection.close()
        reply.data = json.loads(reply.content) if "/json" in reply.getheader("Content-Type", "") else None
        return reply

    def get(self, path, token=None):
        reply = self.request(path, token=token)
        assert reply.status == 200, reply.content
        return reply.data


@contextmanager
def _serving(*arguments):
    (port,) = free_ports(1)
    process = subprocess.Popen([*DIE_WITH_PARENT, sys.executable, "-m", *map(str, arguments), f"--port={port}"])

    def answers():
        assert process.poll() is None, "the dashboard has ended"
        try:
            return Dashboard(port).request("/healthz").status == 200
        except OSError:
            return False

    try:
        wait_for(answers, "the dashboard", timeout=600)
        yield Dashboard(port)
    finally:
        process.kill()
        process.wait()


def on_this_machine(*arguments):
    return _serving("rljob", "dashboard", *arguments)


def as_in_the_cluster(api_server):
    options = (f"--server={api_server.url}", f"--ca-file={api_server.ca_file}", "--host=127.0.0.1")
    return _serving("rljob_operator.dashboard", *options)


def write_folder(folder, metrics=(), samples=(), **status):
    """An output folder of any size or state, without the training that it would take."""
    folder.mkdir(parents=True)
    for name, lines in (("metrics", metrics), ("samples", samples)):
        with (folder / f"{name}.jsonl").open("w") as file:
            file.writelines(json.dumps(line) + "\n" for line in lines)
    job = grpo_with('metadata.creationTimestamp="2026-01-01T00:00:00Z"') | {"status": {"phase": "Succeeded", **status}}
    (folder / "rljob.json").write_text(json.dumps(job))
    return folder
