"""A Generator over the whole fleet. Its callers never learn that a server came, went or changed its weights."""

import asyncio
from dataclasses import replace

from rljob_worker.generation.base import Completion, Request
from rljob_worker.generation.messages import GENERATE_ROUTE, Generate
from rljob_worker.rollouts.fleet.members import Members
from rljob_worker.rollouts.fleet.remote import RemoteServer, ServerFailed

# Past this many samples on every server, work stays here, where a server that joins later can get it.
MAX_LOAD = 512
# A request that fails this often in a row is likely what brings the servers down.
MAX_FAILURES = 10


class FleetGenerator:
    def __init__(self, members: Members) -> None:
        self.resent = 0
        self._members = members
        self._queue = asyncio.Lock()

    async def generate(self, requests: list[Request]) -> list[Completion]:
        completions = [Completion() for _ in requests]
        failures = 0
        while unfinished := [n for n, completion in enumerate(completions) if completion.finish == "interrupted"]:
            rest = [_resumed(requests[n], completions[n]) for n in unfinished]
            try:
                parts = await self._send(rest)
            except ServerFailed as error:
                failures += 1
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

    async def _send(self, requests: list[Request]) -> list[Completion]:
        members = self._members
        async with self._queue:
            server = await members.until(self._least_loaded)
        assert members.release
        oldest = members.release.version
        # The server is chosen before it has the newest weights. Otherwise the first to get them would get all work.
        server.load += len(requests)
        try:
            await members.until(lambda: server not in members or (server.state.serving or ()) >= oldest)
            if server not in members:
                return [Completion() for _ in requests]
            reply = await server.call(GENERATE_ROUTE, Generate(oldest=oldest, requests=requests))
            if reply.state.leaving:
                members.drop(server, "it handed back its work")
            return reply.completions
        except ServerFailed as error:
            members.drop(server, error)
            raise
        finally:
            server.load -= len(requests)
            members.changed()

    def _least_loaded(self) -> RemoteServer | None:
        with_room = (server for server in self._members.started() if server.load < MAX_LOAD)
        return min(with_room, key=lambda server: server.load, default=None)


def _resumed(request: Request, so_far: Completion) -> Request:
    return replace(request, generated=(*request.generated, *so_far.token_ids))
