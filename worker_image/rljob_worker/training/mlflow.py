"""A job's run on an MLflow tracking server. Its REST API is spoken directly, so that no image needs its client."""

import base64
import json
import os
import re
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from http.client import HTTPException
from typing import Any
from urllib.parse import unquote, urlencode, urlsplit

from rljob_api.errors import UserError
from rljob_api.protocol import Assignment
from rljob_api.spec.monitoring import MlflowSpec
from rljob_worker.runtime.outages import may_pass

_TIMEOUT_SECONDS = 20
# The server's limits.
_MAX_METRICS, _MAX_PARAMETERS, _MAX_NAME_LENGTH, _MAX_VALUE_LENGTH = 1000, 100, 250, 500
_UID_TAG = "rljob_uid"


class MlflowRun:
    """Every attempt finds the same run. A thread sends the metrics, and keeps them through an outage."""

    def __init__(
        self, spec: MlflowSpec, assignment: Assignment, settings: Mapping[str, Any], warn: Callable[[str], None]
    ) -> None:
        url = urlsplit(spec.url or os.environ.get("MLFLOW_TRACKING_URI", ""))
        if url.scheme not in ("http", "https"):
            raise UserError("spec.logging.mlflow.url: is required, unless MLFLOW_TRACKING_URI is an http(s) address.")
        self._url = url._replace(netloc=url.netloc.rpartition("@")[2]).geturl().rstrip("/")
        self._authorization = _authorization(url.username, url.password)
        self._experiment, self._assignment, self._settings, self._warn = spec.experiment, assignment, settings, warn
        self._id: str | None = None
        self._unsent: list[dict[str, Any]] = []
        self._thread = ThreadPoolExecutor(1, "mlflow")
        self._sending: Future[None] | None = None
        self._send_if_reachable()

    def log(self, step: int, metrics: dict[str, float]) -> None:
        when = {"step": step, "timestamp": _now()}
        self._unsent.extend([{"key": _key(name), "value": value, **when} for name, value in metrics.items()])
        if self._sending is None or self._sending.done():
            if self._sending:
                self._sending.result()
            self._sending = self._thread.submit(self._send_if_reachable)

    def end(self, status: str) -> None:
        self._thread.shutdown()
        self._send()
        self._call("runs/update", run_id=self._id, status=status, end_time=_now())

    def _send_if_reachable(self) -> None:
        try:
            self._send()
        except ConnectionError:
            self._warn(f"MLflow at {self._url} has been out of reach. It gets the metrics when it answers again.")

    def _send(self) -> None:
        self._id = self._id or self._open()
        while batch := self._unsent[:_MAX_METRICS]:
            self._call("runs/log-batch", run_id=self._id, metrics=batch)
            del self._unsent[: len(batch)]

    def _open(self) -> str:
        experiment, uid = self._experiment_id(), self._assignment.job_uid
        found = self._call("runs/search", experiment_ids=[experiment], filter=f"tags.{_UID_TAG} = '{uid}'").get("runs")
        if found:
            run = found[0]
            self._call("runs/update", run_id=run["info"]["run_id"], status="RUNNING")
        else:
            named: dict[str, Any] = {"run_name": self._assignment.job_name, "tags": [{"key": _UID_TAG, "value": uid}]}
            run = self._call("runs/create", experiment_id=experiment, start_time=_now(), **named)["run"]
        # A parameter cannot change, so the present value of one that has been edited is a tag.
        logged = {each["key"]: each["value"] for each in run.get("data", {}).get("params", ())}
        tagged = {each["key"] for each in run.get("data", {}).get("tags", ())}
        for key, value in _flat("", self._settings):
            if logged.get(key, value) != value or f"edited.{key}" in tagged:
                self._call("runs/set-tag", run_id=run["info"]["run_id"], key=f"edited.{key}", value=value)
        new = [{"key": key, "value": value} for key, value in _flat("", self._settings) if key not in logged]
        for start in range(0, len(new), _MAX_PARAMETERS):
            self._call("runs/log-batch", run_id=run["info"]["run_id"], params=new[start : start + _MAX_PARAMETERS])
        return str(run["info"]["run_id"])

    def _experiment_id(self) -> str:
        by_name = f"experiments/get-by-name?{urlencode({'experiment_name': self._experiment})}"
        if not (found := self._call(by_name, unless="RESOURCE_DOES_NOT_EXIST")):
            # Another job of a sweep may be quicker.
            self._call("experiments/create", unless="RESOURCE_ALREADY_EXISTS", name=self._experiment)
            found = self._call(by_name)
        return str(found["experiment"]["experiment_id"])

    def _call(self, route: str, unless: str = "", **body: Any) -> dict[str, Any]:
        """The error code `unless` gives an empty reply."""
        content, headers = json.dumps(body).encode() if body else None, {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{self._url}/api/2.0/mlflow/{route}", content, headers)
        if self._authorization:
            request.add_unredirected_header("Authorization", self._authorization)
        try:
            with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as reply:
                return dict(json.load(reply))
        except urllib.error.HTTPError as error:
            problem = " ".join(error.read(300).decode(errors="replace").split())
            if unless and unless in problem:
                return {}
            if may_pass(error.code):
                raise ConnectionError(f"MLflow at {self._url} answers with HTTP status {error.code}.") from None
            problem = f"HTTP status {error.code}: {problem}"
        except (OSError, HTTPException) as error:
            raise ConnectionError(f"MLflow at {self._url} is out of reach: {error}") from None
        except (ValueError, TypeError):
            problem = "something other than MLflow's JSON"
        raise UserError(
            f"spec.logging.mlflow: {self._url} answers with {problem}. Check the address, and MLFLOW_TRACKING_TOKEN or "
            "MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD."
        )


def _authorization(user: str | None, password: str | None) -> str | None:
    user = unquote(user or "") or os.environ.get("MLFLOW_TRACKING_USERNAME")
    password = unquote(password or "") or os.environ.get("MLFLOW_TRACKING_PASSWORD")
    if user and password:
        return f"Basic {base64.b64encode(f'{user}:{password}'.encode()).decode()}"
    return f"Bearer {token}" if (token := os.environ.get("MLFLOW_TRACKING_TOKEN")) else None


def _flat(prefix: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flat(f"{prefix}.{name}" if prefix else str(name), item)
    else:
        yield _key(prefix), str(value)[:_MAX_VALUE_LENGTH]


def _key(name: str) -> str:
    """The server takes few signs, and reads a name as a path."""
    parts = re.sub(r"[^\w\-. /]", "_", name.replace("@", "_at_"))[:_MAX_NAME_LENGTH].split("/")
    return "/".join(part if part.strip(".") else "_" for part in parts)


def _now() -> int:
    return int(time.time() * 1000)
