"""Generates on the whole fleet. Its callers never learn that a server came, went or changed its weights."""

import math
import time
from array import array
from dataclasses import replace

import aiohttp

from rljob_worker.generation.base import Completion, Request
from rljob_worker.generation.messages import GENERATE_ROUTE, Generate
from rljob_worker.rollouts.fleet.bookings import Bookings, Turn
from rljob_worker.rollouts.fleet.remote import RemoteServer, ServerAbsent, ServerFailed

# A request that fails this often in a row is likely what brings the servers down.
MAX_FAILURES = 10


class FleetGenerator:
    def __init__(self, bookings: Bookings, session: aiohttp.ClientSession) -> None:
        self.resent = 0
        self.fastest_token_seconds = math.inf  # of any call to a server
        self._bookings, self._session = bookings, session

    async def generate(self, turn: Turn, requests: list[Request]) -> list[Completion]:
        completions = [Completion() for _ in requests]
        failures = 0
        while unfinished := [n for n, completion in enumerate(completions) if completion.finish == "interrupted"]:
            rest = [_resumed(requests[n], completions[n]) for n in unfinished]
            try:
                parts = await self._send(turn, rest)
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
                completion.experts += part.experts
                completion.finish = part.finish
        return completions

    async def _send(self, turn: Turn, requests: list[Request]) -> list[Completion]:
        keep = any(request.keep for request in requests)
        async with self._bookings.server_for(turn, len(requests), keep) as booked:
            server, began = RemoteServer(booked.address, self._session), time.monotonic()
            try:
                reply = await server.call(GENERATE_ROUTE, Generate(oldest=booked.version, requests=requests))
            except ServerFailed as error:
                booked.fault = str(error)
                raise
            if tokens := max((len(each.token_ids) for each in reply.completions), default=0):
                self.fastest_token_seconds = min(self.fastest_token_seconds, (time.monotonic() - began) / tokens)
            if reply.state.leaving:
                booked.fault = "it handed back its work"
            return reply.completions


def _resumed(request: Request, so_far: Completion) -> Request:
    generated = array("i", request.generated) + so_far.token_ids
    if request.experts_from is None or not so_far.token_ids:
        return replace(request, generated=generated)
    return replace(request, generated=generated, experts_from=len(request.prompt) + len(generated) - 1)
