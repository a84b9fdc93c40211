"""A trainer pod's HTTP routes. They all only report."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import suppress

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from rljob_api import protocol
from rljob_worker.output.lines import METRICS, SAMPLES, last_step, live_folder, read_steps
from rljob_worker.runtime.auth import token_middleware
from rljob_worker.supervisor.state import WorkerState

_MAX_REQUEST_BYTES = 1024
_MAX_HISTORY_LINES = 1000
_FOLLOWER_PATIENCE_SECONDS = 15.0


class Routes:
    def __init__(self, state: WorkerState) -> None:
        self._state, self._folder = state, live_folder(state.assignment)
        self._history_read_to = -1 if state.assignment.followed else None
        self._registry = CollectorRegistry()
        self._registry.register(_Gauges(state))

    def application(self) -> web.Application:
        application = web.Application(middlewares=[token_middleware()], client_max_size=_MAX_REQUEST_BYTES)
        application.router.add_get(protocol.HEALTH_ROUTE, self._health)
        application.router.add_get(protocol.REPORT_ROUTE, self._report)
        application.router.add_get(protocol.METRICS_ROUTE, self._metrics)
        if self._state.assignment.index == 0:
            application.router.add_get(protocol.HISTORY_ROUTE, self._history)
            application.router.add_get(protocol.SAMPLES_ROUTE, self._samples)
        return application

    async def let_follower_catch_up(self) -> None:
        """Whoever follows the history gets a moment to fetch its end, and then the last samples."""
        if self._history_read_to is None:
            return
        last = last_step(self._folder / METRICS, self._newest)
        with suppress(TimeoutError):
            async with asyncio.timeout(_FOLLOWER_PATIENCE_SECONDS):
                while self._history_read_to < last and not self._state.stopped:
                    await asyncio.sleep(0.1)
                await asyncio.sleep(1)

    async def _health(self, request: web.Request) -> web.Response:
        return web.Response(text="ok")

    async def _report(self, request: web.Request) -> web.Response:
        return web.json_response(text=self._state.report.model_dump_json())

    async def _metrics(self, request: web.Request) -> web.Response:
        return web.Response(body=generate_latest(self._registry), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _history(self, request: web.Request) -> web.Response:
        after = _step(request, "after", -1)
        lines = await asyncio.to_thread(read_steps, self._folder / METRICS, after + 1, self._newest, _MAX_HISTORY_LINES)
        self._history_read_to = lines[-1][0] if lines else after
        return _json_list(lines)

    async def _samples(self, request: web.Request) -> web.Response:
        file = self._folder / SAMPLES
        step = _step(request, "step", await asyncio.to_thread(last_step, file, self._newest))
        return _json_list(await asyncio.to_thread(read_steps, file, step, min(step, self._newest)))

    @property
    def _newest(self) -> int:
        """Later lines are left from an attempt that was abandoned, and are about to be dropped."""
        report = self._state.report
        return -1 if report.total_steps is None else report.step


class _Gauges(Collector):
    def __init__(self, state: WorkerState) -> None:
        self._state = state

    def collect(self) -> Iterator[GaugeMetricFamily]:
        report, job = self._state.report, self._state.assignment.job_name
        idle = self._state.seconds_without_progress(time.monotonic())
        late = report.load.late_seconds / report.load.seconds if report.load and report.load.seconds else None
        for name, meaning, value in (
            ("attempt", "Grows with every start of the trainer pods.", report.attempt),
            ("step", "The last finished step.", report.step),
            ("total_steps", "The steps that the job will run.", report.total_steps),
            ("checkpoint_step", "The step of the newest checkpoint.", report.checkpoint_step),
            ("waiting_for_servers", "1 while no generation server is ready.", report.waiting_for_servers),
            ("backlog_samples", "Samples that wait for a generation server or run on one.", self._state.backlog),
            ("token_waiting_share", "The share of recent time spent waiting for tokens.", late),
            ("seconds_since_progress", "Time since a rank of this pod showed a sign of life.", idle),
        ):
            if value is not None:
                gauge = GaugeMetricFamily(f"rljob_trainer_{name}", meaning, labels=["rljob"])
                gauge.add_metric([job], float(value))
                yield gauge
        metrics = GaugeMetricFamily("rljob_trainer_metric", "The last step's metrics.", labels=["rljob", "name"])
        for name, value in report.metrics.items():
            metrics.add_metric([job, name], value)
        yield metrics


def _step(request: web.Request, name: str, default: int) -> int:
    try:
        return int(request.query.get(name, default))
    except ValueError:
        raise web.HTTPBadRequest(text=f"`{name}` must be a step's number.") from None


def _json_list(lines: list[tuple[int, bytes]]) -> web.Response:
    return web.Response(body=b"[%s]" % b",".join(line for _, line in lines), content_type="application/json")
