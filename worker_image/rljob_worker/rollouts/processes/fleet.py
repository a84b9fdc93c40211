"""The process that keeps the fleet: it finds the servers, gets the weights to them, and shares out the work."""

import asyncio
import functools
from contextlib import AsyncExitStack

from rljob_worker.generation.http import client_session, listening
from rljob_worker.rollouts.fleet.bookings import answer_bookings
from rljob_worker.rollouts.fleet.dispatch import Dispatcher
from rljob_worker.rollouts.fleet.members import Members
from rljob_worker.rollouts.fleet.remote import join_address
from rljob_worker.rollouts.processes.child import Parent, Setup
from rljob_worker.runtime.channel import Channel
from rljob_worker.weights.staging import Staging


async def keep_fleet(setup: Setup, parent: Parent, episode_processes: list[Channel]) -> None:
    """Its messages are Releases."""
    assignment, generation = setup.assignment, setup.spec.generation
    async with AsyncExitStack() as stack:
        staging, address = Staging(assignment.scratch), None
        if generation.weight_sync == "http":
            await stack.enter_async_context(listening([staging.route()], assignment.host, assignment.weights_port))
            address = join_address(assignment.advertised_host, assignment.weights_port)
        session = await stack.enter_async_context(client_session(generation.timeout_seconds))
        members = Members(assignment.servers, address, session, functools.cache(parent.warn))
        dispatcher = Dispatcher(members)

        def numbers() -> dict[str, int]:
            weights = {"trainer_weight_bytes": staging.bytes_sent, "damaged_parcels": members.damaged_parcels}
            serving = [server.state.serving for server in members.started()]
            in_service = members.release is not None and members.release.version in serving
            return {"servers": len(serving), "newest_in_service": in_service, **weights}

        async with asyncio.TaskGroup() as tasks:
            for work in (members.run(), dispatcher.run(), parent.report(numbers)):
                tasks.create_task(work)
            for channel in episode_processes:
                tasks.create_task(answer_bookings(channel, dispatcher, members))
            while True:
                members.publish(await parent.receive())
