"""Log lines, as text or JSON, with the job's secrets taken out."""

import json
import logging
import os
import re
import sys
from datetime import UTC, datetime

from rljob_api.protocol import LOG_FORMAT_VARIABLE
from rljob_api.spec import RLJobSpec

_SECRET_NAME = re.compile(r"TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIAL|AUTH|KEY", re.IGNORECASE)
_PLAIN_NAME = re.compile(r"HOSTNAME|USER|LOGNAME|LANG|TERM|RLJOB_ASSIGNMENT|(LC|KUBERNETES|PYTHON|XDG)_.*")
_URL_LOGIN = re.compile(r"(?<=://)[^/\s@]{1,2048}@")
_URL_QUERY = re.compile(r"(://[^\s?]{1,2048}\?)[^\s'\")]+")
_SHORTEST_SECRET = 6


class Redactor:
    """Replaces the value of each secret variable by its name, and drops the logins and queries of URLs."""

    def __init__(self, spec: RLJobSpec | None = None) -> None:
        written = spec.as_written() if spec else {}
        named = {entry["name"] for entry in written.get("env", []) if "secretKeyRef" in entry.get("valueFrom", {})}
        # A worker cannot tell which variables a whole Secret brought, so then any that might be one is hidden.
        any_may_be = any("secretRef" in source for source in written.get("envFrom", []))
        secrets = {
            value.strip(): name
            for name, value in os.environ.items()
            if name in named
            or (_SECRET_NAME.search(name) and not os.path.exists(value))
            or (any_may_be and not _PLAIN_NAME.fullmatch(name) and not os.path.exists(value))
        }
        self._secrets = [
            (value, f"<${secrets[value]}>")
            for value in sorted(secrets, key=len, reverse=True)
            if len(value) >= _SHORTEST_SECRET
        ]

    def __call__(self, text: str) -> str:
        for value, name in self._secrets:
            text = text.replace(value, name)
        return _URL_QUERY.sub(r"\1...", _URL_LOGIN.sub("...@", text))


class _Formatter(logging.Formatter):
    def __init__(self, job: str, process: str, redact: Redactor) -> None:
        super().__init__()
        self._job, self._process, self._redact = job, process, redact
        self._as_json = os.environ.get(LOG_FORMAT_VARIABLE) == "json"

    def format(self, record: logging.LogRecord) -> str:
        message, time = self._redact(super().format(record)), datetime.fromtimestamp(record.created, UTC)
        if not self._as_json:
            return f"{time:%Y-%m-%d %H:%M:%S} {record.levelname:<7} {self._process}: {message}"
        origin = {"job": self._job, "process": self._process, "logger": record.name}
        return json.dumps({"time": time.isoformat(), "level": record.levelname.lower(), **origin, "message": message})


def set_up_logging(job: str, process: str, redact: Redactor, quiet: bool = False) -> None:
    """`quiet` is for the ranks that would only repeat what their pod's first rank says."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter(job, process, redact))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("rljob_worker").setLevel(logging.WARNING if quiet else logging.INFO)
    logging.captureWarnings(True)
    for name in ("transformers", "datasets", "huggingface_hub"):  # they bring handlers of their own
        logging.getLogger(name).handlers.clear()
        logging.getLogger(name).propagate = True
