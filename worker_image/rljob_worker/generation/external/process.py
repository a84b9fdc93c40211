"""A maker's server as a child process: its environment, its log and its end."""

import logging
import os
import signal
import subprocess
import sys
import threading
from collections import deque
from contextlib import suppress
from functools import partial

import psutil

from rljob_api.errors import UserError
from rljob_api.protocol import READ_TOKEN_VARIABLE, TOKEN_VARIABLE
from rljob_worker.generation.backend import BackendConfig, BackendFailed
from rljob_worker.generation.external.dialect import Launch
from rljob_worker.runtime.machine import die_with_parent

_log = logging.getLogger(__name__)

_BAD_ARGUMENTS = 2  # argparse's exit code
# The job's tokens, and what would make its ranks join the trainer's.
_WITHHELD = {TOKEN_VARIABLE, READ_TOKEN_VARIABLE, "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"}


class ServerProcess:
    def __init__(self, config: BackendConfig, launch: Launch, secret: str) -> None:
        self._name = config.generation.backend
        self._python_variable = f"RLJOB_{self._name.upper()}_PYTHON"
        self._last_lines: deque[str] = deque(maxlen=200)
        self._descendants: set[psutil.Process] = set()
        python = os.environ.get(self._python_variable) or sys.executable
        trust = ["--trust-remote-code"] if config.spec.models.actor.trust_remote_code else []
        # -P keeps the job's own files, in the working directory, from shadowing the server's modules.
        command = [python, "-P", "-m", launch.module, *launch.defaults, *config.spec.generation.args, *launch.fixed]
        try:
            self._process = subprocess.Popen(
                [*command, *trust],
                env=_environment(config) | launch.environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
                preexec_fn=partial(die_with_parent, os.getpid(), signal.SIGTERM),
            )
        except OSError as error:
            raise UserError(f"{self._python_variable}: cannot run {python}: {error.strerror}.", "NoBackend") from None
        self._relay = threading.Thread(target=self._relay_log, args=(secret,), daemon=True)
        self._relay.start()

    def check(self) -> None:
        code = self._process.poll()
        if code is None:
            return
        self._relay.join(1)
        lines = [line for line in list(self._last_lines) if line]
        cause = next((line for line in reversed(lines) if "error" in line.lower()), lines[-1] if lines else "")[-500:]
        if f"No module named '{self._name}'" in cause:
            raise UserError(
                f"{self._name} is not installed here. Use the worker's {self._name} image, "
                f"or set {self._python_variable} to a Python that has it.",
                "NoBackend",
            )
        if code == _BAD_ARGUMENTS:
            raise UserError(f"spec.generation.args: {self._name} refused them: {cause}", "InvalidSpec")
        raise BackendFailed(f"{self._name} ended with exit code {code}: {cause}")

    def note_descendants(self) -> None:
        """They hold the devices, and can no longer be found once their parent has crashed."""
        with suppress(psutil.Error):
            if self._process.poll() is None:
                self._descendants.update(psutil.Process(self._process.pid).children(recursive=True))

    def kill(self) -> None:
        self.note_descendants()
        self._process.kill()
        for process in self._descendants:
            with suppress(psutil.Error):
                process.kill()
        self._process.wait()

    def _relay_log(self, secret: str) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                self._last_lines.append(line.replace(secret, "***").rstrip())
                _log.info("%s: %s", self._name, self._last_lines[-1])


def _environment(config: BackendConfig) -> dict[str, str]:
    environment = {name: value for name, value in os.environ.items() if name not in _WITHHELD}
    if config.accelerator == "cuda":
        own = range(config.first_device, config.first_device + config.generation.devices_each)
        visible = environment.get("CUDA_VISIBLE_DEVICES")
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(visible.split(",")[n] if visible else str(n) for n in own)
    return environment
