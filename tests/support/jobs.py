"""Runs manifests through the real local runner and the real workers, forked from the tests to spare the imports."""

import json
import os
import sys
import time
import traceback
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import rljob_worker.training.session  # noqa: F401 (what every worker would import)
from rljob.local.order import place_jobs
from rljob.local.runner import LocalRun
from rljob_api.manifest import load_manifest
from rljob_api.status import JobStatus, Phase
from rljob_worker.runtime.machine import die_with_parent
from rljob_worker.supervisor.main import main

DEADLINE_SECONDS = 600


def manifest_of(spec, name="test"):
    """Failures are not retried, unless the spec asks for that."""
    spec = {"accelerator": "cpu", "backoffLimit": 0, **spec}
    return {"apiVersion": "rljob.dev/v1alpha1", "kind": "RLJob", "metadata": {"name": name}, "spec": spec}


def write_manifest(folder, *documents):
    """Each is a whole object, or just a job's spec. Paths in them become text."""
    objects = [document if "kind" in document else manifest_of(document) for document in documents]
    path = Path(folder, "job.yaml")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n---\n".join(json.dumps(each, default=str) for each in objects))
    return path


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()] if Path(path).exists() else []


@dataclass
class Result:
    status: JobStatus
    folder: Path  # the output folder

    @property
    def metrics(self):
        return read_rows(self.folder / "metrics.jsonl")

    @property
    def samples(self):
        return read_rows(self.folder / "samples.jsonl")

    @property
    def log(self):
        return "\n".join(path.read_text(errors="replace") for path in sorted(self.folder.glob("logs/*.log")))


class ForkedWorker:
    """In place of `python -m rljob_worker`."""

    def __init__(self, environment, directory, log):
        parent, self.status = os.getpid(), None
        self.pid = os.fork()
        if self.pid:
            return
        status = 1
        try:
            os.setsid()
            die_with_parent(parent)
            os.chdir(directory)
            os.environ.clear()
            os.environ.update(environment)
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
            sys.stdout = sys.stderr = os.fdopen(2, "w", buffering=1)
            status = main()
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)

    def poll(self, options=os.WNOHANG):
        if self.status is None and (ended := os.waitpid(self.pid, options))[0]:
            self.status = os.waitstatus_to_exitcode(ended[1])
        return self.status

    def wait(self):
        return self.poll(0)

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)


class Job(LocalRun):
    """A running job. It moves on only inside `until` and `finish`; its workers run all the time."""

    def until(self, condition, what="the condition"):
        deadline = time.monotonic() + DEADLINE_SECONDS
        while not (met := condition()):
            assert not self.over, f"the job ended before {what}: {self.status.message}\n{self.result.log[-6000:]}"
            assert time.monotonic() < deadline, f"waited too long for {what}\n{self.result.log[-6000:]}"
            time.sleep(0.05)
            self.tick()
        return met

    def until_step(self, step):
        self.until(lambda: self.status.progress.step >= step, f"step {step}")

    def worker(self, role="trainer", number=0):
        """The newest one. It has `.process.pid` and `.assignment`."""
        return self.workers[max(each for each in self.workers if each[:2] == (role, number))]

    def finish(self, check=True):
        self.until(lambda: self.over, "the end")
        assert not check or self.status.phase is Phase.SUCCEEDED, f"{self.status.message}\n{self.result.log[-6000:]}"
        # Or whatever a test says of every line would hold of none.
        assert not check or not self.store.local or self.result.metrics, "the job logged no metrics"
        return self.result

    @property
    def result(self):
        return Result(self.status, self.home)


@contextmanager
def start_job(spec, folder, output="output", others=()):
    """`folder` is the working directory, and holds the output. Started again with the same two, the job resumes."""
    manifest = load_manifest(write_manifest(folder, spec, *others))
    (placed,) = place_jobs(manifest, output if "://" in str(output) else str(Path(folder, output)))
    with Job(manifest, placed, starter=ForkedWorker) as job:
        yield job


def run_job(spec, folder, output="output", others=(), check=True):
    with start_job(spec, folder, output, others) as job:
        return job.finish(check)
