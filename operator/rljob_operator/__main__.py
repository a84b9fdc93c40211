"""`python -m rljob_operator`: wires the parts together and runs them until one ends or a signal comes."""

import argparse
import asyncio
import gc
import logging
import secrets
import signal
import socket
import sys
from pathlib import Path

import uvloop
from aiohttp import web
from pythonjsonlogger.json import JsonFormatter

from rljob_api.errors import UserError
from rljob_operator.controller.cache import Cache
from rljob_operator.controller.controller import Controller
from rljob_operator.controller.server import application
from rljob_operator.controller.watch import Watcher, require_definition
from rljob_operator.controller.workers import WorkerClient, new_session
from rljob_operator.jobs.config import Config, load_config
from rljob_operator.jobs.tokens import load_key
from rljob_operator.kube.async_client import AsyncKube
from rljob_operator.kube.errors import ApiError
from rljob_operator.kube.lease import Lease

log = logging.getLogger("rljob_operator")

# More only add TLS handshakes, which are what a busy API server can least afford.
_CONNECTIONS = 24


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m rljob_operator", description="Runs RLJobs as pods.")
    parser.add_argument("--config", type=Path, default=Path("/etc/rljob/config.yaml"), help="written by the chart")
    parser.add_argument("--host", default=None, help="the address that serves health and metrics (default: all)")
    arguments = parser.parse_args()
    try:
        config = load_config(arguments.config)
        _set_up_logging(config)
        # Nearly all that a burst of jobs allocates is freed by counting, and the collector would keep scanning it.
        gc.freeze()
        gc.set_threshold(20_000)
        uvloop.run(_run(config, arguments.host))
    except UserError as error:
        sys.exit(f"rljob-operator: {error}")


def _set_up_logging(config: Config) -> None:
    handler, line = logging.StreamHandler(), "%(asctime)s %(levelname)s %(name)s %(message)s"
    renamed = {"asctime": "time", "levelname": "level", "name": "logger"}
    as_json = config.log_format == "json"
    handler.setFormatter(JsonFormatter(line, rename_fields=renamed) if as_json else logging.Formatter(line))
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.captureWarnings(True)
    log.setLevel(logging.INFO)


async def _run(config: Config, host: str | None) -> None:
    stopping = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    # The Lease and the watches never wait for a connection, so that a burst of jobs cannot hold them up.
    async with AsyncKube.connect(_CONNECTIONS) as api, AsyncKube.connect() as unqueued, new_session() as session:
        cache = Cache()
        if (key := await _connect(api, config, stopping)) is None:
            return
        client = WorkerClient(session, key)
        controller = Controller(api, cache, config, key, client)
        watcher = Watcher(unqueued, cache, config, controller)
        identity = f"{socket.gethostname()}_{secrets.token_hex(4)}"
        lease = Lease(unqueued, config.namespace, config.name, identity, config.lease_seconds)
        server = web.AppRunner(application(cache, controller, client), access_log=None)
        await server.setup()
        await web.TCPSite(server, host, config.port).start()
        work = (lease.run(controller.lead), watcher.listen(), watcher.audit(), stopping.wait())
        tasks = [asyncio.create_task(each) for each in work]
        ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks, timeout=10)
        await lease.release()
        await server.cleanup()
        for task in ended:
            task.result()


async def _connect(api: AsyncKube, config: Config, stopping: asyncio.Event) -> bytes | None:
    """The operator's key, once the API server answers and knows RLJobs."""
    while not stopping.is_set():
        try:
            await require_definition(api)
            return await load_key(api, config.namespace, config.name)
        except ApiError as error:
            log.warning("Cannot start yet: %s", error)
            await asyncio.sleep(2)
    return None


if __name__ == "__main__":
    main()
