"""Keeps a tensor group's decoders in step, when only its first rank knows what is asked and when."""

import pickle
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from rljob_worker.generation.base import Completion, Request
from rljob_worker.generation.builtin.decoder import Decoder


class Leader:
    """Stands for the first rank's decoder. Before each step it tells the others all calls since the last one."""

    def __init__(self, decoder: Decoder, group: dist.ProcessGroup) -> None:
        self._decoder, self._group = decoder, group
        self._untold: list[bytes] = []  # pickled at once, since a caller that has cancelled may change its prompt
        self._failure: Exception | None = None

    def submit(self, ticket: int, requests: list[Request]) -> None:
        self._decoder.submit(ticket, requests)
        self._note("submit", ticket, requests)

    def cancel(self, ticket: int) -> None:
        self._decoder.cancel(ticket)
        self._note("cancel", ticket)

    def interrupt(self) -> dict[int, list[Completion]]:
        self._note("interrupt")
        return self._decoder.interrupt()

    def step(self) -> dict[int, list[Completion]]:
        try:
            self._tell(goes_on=True)
            return self._decoder.step()
        except Exception as error:
            self._failure = error
            raise

    def dismiss(self) -> None:
        """The others return from `follow`."""
        self._tell(goes_on=False)

    def _note(self, *call: object) -> None:
        self._untold.append(pickle.dumps(call))

    def _tell(self, goes_on: bool) -> None:
        if self._failure:
            raise self._failure  # the others may still be in that step, and would never listen
        calls, self._untold = self._untold, []
        _from_first(self._group, (calls, goes_on))


def follow(decoder: Decoder, group: dist.ProcessGroup, on_step: Callable[[], None]) -> None:
    """Does what the group's Leader does, until it is dismissed."""
    while True:
        calls, goes_on = _from_first(group)
        for name, *arguments in map(pickle.loads, calls):
            getattr(decoder, name)(*arguments)
        if not goes_on:
            return
        decoder.step()
        on_step()


def _from_first(group: dist.ProcessGroup, value: object = None) -> Any:
    values = [value]
    dist.broadcast_object_list(values, group=group, group_src=0)
    return values[0]
