"""A Generator over the whole fleet. Its callers never learn that a server came, went or changed its weights."""

import asyncio
import itertools
from dataclasses import replace

from rljob_worker.generation.base import Completion, Request
from rljob_worker.generation.messages import GENERATE_ROUTE, Generate
from rljob_worker.rollouts.fleet.dispatch import Dispatcher
from rljob_worker.rollouts.fleet.members import Members
from rljob_worker.rollouts.fleet.remote import ServerAbsent, ServerFailed

# A request that fails this often in a row is likely what brings the servers down.
MAX_FAILURES = 10


class FleetGenerator:
    def __init__(self, members: Members) -> None:
        self.resent = 0
        self._members = members
        self._dispatcher = Dispatcher(members)
        self._age_ranks = itertools.count()

    async def run(self) -> None:
        """For as long as it is in use."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._members.run())
            tasks.create_task(self._dispatcher.run())

    async def generate(self, requests: list[Request]) -> list[Completion]:
        completions = [Completion() for _ in requests]
        age_rank, failures = next(self._age_ranks), 0
        while unfinished := [n for n, completion in enumerate(completions) if completion.finish == "interrupted"]:
            rest = [_resumed(requests[n], completions[n]) for n in unfinished]
            try:
                parts = await self._send(age_rank, rest)
            except ServerFailed as error:
                failures += not isinstance(error, ServerAbsent)
                self.resent += 1
                if failures == MAX_FAILURES:
                    raise RuntimeError(f"a request failed {failures} times in a row, last on {error}") from error
                continue
            failures = 0
            for n, part in zip(unfinished, parts, strict=True):
                completion = completions[n]
                completion.token_ids += part.token_ids
                completion.logprobs += part.logprobs
                completion.versions += part.versions
                completion.finish = part.finish
        return completions

    async def _send(self, age_rank: int, requests: list[Request]) -> list[Completion]:
        async with self._dispatcher.server_for(age_rank, len(requests)) as (server, version):
            try:
                reply = await server.call(GENERATE_ROUTE, Generate(oldest=version, requests=requests))
            except ServerFailed as error:
                self._members.drop(server, error)
                raise
            if reply.state.leaving:
                self._members.drop(server, "it handed back its work")
            return reply.completions


def _resumed(request: Request, so_far: Completion) -> Request:
    return replace(request, generated=(*request.generated, *so_far.token_ids))
