"""The generation server: one protocol in front of any backend. It starts empty and gets all from the trainer."""

import asyncio
import logging
import signal
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

import prometheus_client
from aiohttp import web
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from pydantic import ValidationError

from rljob_api.plan import make_plan
from rljob_api.protocol import HEALTH_ROUTE, METRICS_ROUTE, REPORT_ROUTE, Assignment, Message, Report
from rljob_api.spec import RLJobSpec
from rljob_api.spec.pods import GenerationSpec
from rljob_worker.generation import messages
from rljob_worker.generation.backend import Backend, BackendConfig, InvalidRequest
from rljob_worker.generation.base import Completion
from rljob_worker.generation.builtin_backend import BuiltinBackend
from rljob_worker.generation.external.backend import ExternalBackend
from rljob_worker.generation.http import client_session, listening
from rljob_worker.generation.service import Damaged, Pulse, Refused, Service

_Call = TypeVar("_Call", bound=Message)
_Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
_log = logging.getLogger(__name__)

_CHECK_SECONDS = 0.5


def run_server(assignment: Assignment, spec: RLJobSpec) -> None:
    """Returns after a stop request, once it has handed back its work. Raises if its backend fails."""
    generation = make_plan(spec).generation
    assert generation and generation.decoupled
    pulse = Pulse()
    config = BackendConfig(spec, generation, assignment.accelerator, pulse.beat)
    backend = BuiltinBackend(config, assignment.scratch) if generation.backend == "hf" else ExternalBackend(config)
    asyncio.run(_serve(backend, pulse, assignment, spec.generation))


async def _serve(backend: Backend, pulse: Pulse, assignment: Assignment, settings: GenerationSpec) -> None:
    stop = asyncio.Event()
    for stop_signal in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(stop_signal, stop.set)
    try:
        async with client_session(settings.timeout_seconds) as session:
            service = Service(backend, pulse, assignment, session, settings)
            async with listening(_routes(service), assignment.host, assignment.port):
                while not stop.is_set():
                    service.check()
                    with suppress(TimeoutError):
                        await asyncio.wait_for(stop.wait(), _CHECK_SECONDS)
                with suppress(TimeoutError):
                    await asyncio.wait_for(service.leave(), assignment.grace_seconds / 2)
    finally:
        await backend.close()


def _routes(service: Service) -> list[web.RouteDef]:
    async def health(_: web.Request) -> web.Response:
        return web.Response(text="ok")

    async def report(_: web.Request) -> web.Response:
        attempt, step = service.state.serving or (0, 0)
        return web.json_response(text=Report(attempt=attempt, step=step, activity=service.activity).model_dump_json())

    async def metrics(_: web.Request) -> web.Response:
        headers = {"Content-Type": prometheus_client.CONTENT_TYPE_LATEST}
        return web.Response(body=prometheus_client.generate_latest(_Metrics(service)), headers=headers)

    async def state(_: web.Request) -> web.Response:
        return web.json_response(text=service.state.model_dump_json())

    return [
        web.get(HEALTH_ROUTE, health),
        web.get(REPORT_ROUTE, report),
        web.get(METRICS_ROUTE, metrics),
        web.get(messages.STATE_ROUTE, state),
        web.post(messages.FETCH_ROUTE, _with_heartbeats(service, messages.Fetch, service.fetch)),
        web.post(messages.SERVE_ROUTE, _with_heartbeats(service, messages.Serve, service.serve)),
        web.post(messages.GENERATE_ROUTE, _with_heartbeats(service, messages.Generate, service.generate)),
        service.staging.route(),
    ]


def _with_heartbeats(
    service: Service, kind: type[_Call], work: Callable[[_Call], Awaitable[list[Completion] | None]]
) -> _Handler:
    async def answer(call: _Call) -> messages.Reply:
        try:
            completions = await work(call)
        except (Refused, InvalidRequest) as error:
            invalid, damaged = isinstance(error, InvalidRequest), isinstance(error, Damaged)
            return messages.Reply(state=service.state, error=str(error), invalid=invalid, damaged=damaged)
        return messages.Reply(state=service.state, completions=completions or [])

    async def handle(request: web.Request) -> web.StreamResponse:
        if (request.content_length or 0) > messages.MAX_BODY_BYTES:
            raise web.HTTPRequestEntityTooLarge(messages.MAX_BODY_BYTES, request.content_length or 0)
        try:
            call = messages.from_body(kind, await request.read())
        except ValidationError as error:
            problem = error.errors()[0]
            raise web.HTTPBadRequest(text=f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}"[:500]) from None
        except ValueError:
            raise web.HTTPBadRequest(text="The body is not one value in MessagePack.") from None
        response = web.StreamResponse(headers={"Content-Type": messages.CONTENT_TYPE})
        reply = asyncio.create_task(answer(call))
        try:
            await response.prepare(request)
            while not (await asyncio.wait([reply], timeout=messages.HEARTBEAT_SECONDS))[0]:
                await response.write(messages.HEARTBEAT)
            await response.write_eof(messages.to_body(reply.result()))
        except ConnectionError:
            _log.info("The caller of %s went away", request.path)
        finally:
            reply.cancel()
        return response

    return handle


@dataclass(frozen=True)
class _Metrics(Collector):
    service: Service

    def collect(self) -> Iterator[Metric]:
        service, name = self.service, "rljob_generation_{}".format
        _, step = service.state.serving or (0, -1)
        yield GaugeMetricFamily(name("running_samples"), "Samples that are running or queued.", service.running)
        yield GaugeMetricFamily(name("weights_step"), "The step of the weights in service, or -1.", step)
        yield CounterMetricFamily(name("tokens"), "Tokens returned to the trainer.", service.tokens_generated)
        if (prefilled := service.tokens_prefilled) is not None:
            yield CounterMetricFamily(name("prefilled_tokens"), "Prompt tokens that were not in the cache.", prefilled)
        yield CounterMetricFamily(name("weight_bytes"), "Weights sent to other servers.", service.staging.bytes_sent)
        yield CounterMetricFamily(name("whole_versions"), "Whole versions that it pulled.", service.wholes_pulled)
