"""The operator's own HTTP routes: health, its metrics, and its workers' metrics."""

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from rljob_api.protocol import HEALTH_ROUTE, METRICS_ROUTE
from rljob_operator.controller import metrics
from rljob_operator.controller.cache import Cache
from rljob_operator.controller.controller import Controller
from rljob_operator.controller.workers import WorkerClient, WorkerError
from rljob_operator.jobs.names import Key


def application(cache: Cache, controller: Controller, client: WorkerClient) -> web.Application:
    async def health(_: web.Request) -> web.Response:
        return web.Response(text="ok")

    async def own_metrics(_: web.Request) -> web.Response:
        metrics.count_jobs(cache.jobs.values() if controller.leading else ())
        return web.Response(body=generate_latest(), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def worker_metrics(request: web.Request) -> web.Response:
        """Relayed, since a worker asks for its job's token and a scraper cannot know each job's."""
        job = cache.jobs.get(Key(request.match_info["namespace"], request.match_info["job"]))
        pods = cache.pods_of(job) if job else []
        pod = next((pod for pod in pods if pod.name == request.match_info["pod"] and pod.reachable), None)
        if pod is None:
            raise web.HTTPNotFound(text="This job has no such running pod.")
        try:
            content = await client.fetch(pod, METRICS_ROUTE)
        except WorkerError as error:
            raise web.HTTPBadGateway(text=str(error)) from None
        return web.Response(body=content, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})

    app = web.Application(client_max_size=1024)
    app.router.add_get(HEALTH_ROUTE, health)
    app.router.add_get(METRICS_ROUTE, own_metrics)
    app.router.add_get(METRICS_ROUTE + "/{namespace}/{job}/{pod}", worker_metrics)
    return app
