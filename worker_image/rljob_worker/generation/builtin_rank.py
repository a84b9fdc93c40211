"""One device of a generation server's built-in generator. Rank 0 hears the server and tells the others."""

import logging
import signal
from pathlib import Path
from typing import Any

import torch.distributed as dist

from rljob_api.errors import UserError
from rljob_worker.generation.backend import BackendConfig, BackendFailed
from rljob_worker.generation.builtin.create import create_decoder
from rljob_worker.generation.builtin.decoder import Decoder
from rljob_worker.modeling.leaves import send_warnings_to
from rljob_worker.runtime.channel import Link
from rljob_worker.runtime.ranks import Ranks
from rljob_worker.weights.files import SEES_IMAGES
from rljob_worker.weights.shards import mapped_tensors

_log = logging.getLogger(__name__)


def run_rank(config: BackendConfig, rank: int, store: Path, server: Link) -> None:
    # A stop request is the server's to act on: it still needs the tokens that it hands back.
    for stop_signal in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop_signal, signal.SIG_IGN)
    size = config.generation.devices_each
    if rank == 0:
        send_warnings_to(server.send)
    try:
        ranks = Ranks.join(dist.FileStore(str(store), size), rank, size, rank, config.accelerator)
        _Rank(config, ranks, server).run()
    except (EOFError, ConnectionError):
        return
    except Exception as error:
        if not isinstance(error, UserError):
            _log.exception("The generator's rank %d failed", rank)
        if rank == 0:
            server.send(error if isinstance(error, UserError) else BackendFailed(f"the generator failed: {error!r}"))
        if rank == 0 or isinstance(error, UserError):
            signal.pause()  # an exit might be noticed before rank 0's cause is read


class _Rank:
    _decoder: Decoder

    def __init__(self, config: BackendConfig, ranks: Ranks, server: Link) -> None:
        self._spec, self._ranks, self._server = config.spec, ranks, server
        self._loaded = False
        self._running: set[int] = set()

    def run(self) -> None:
        while True:
            for command in self._ranks.broadcast(self._commands() if self._ranks.is_first else []):
                self._answer(self._obey(*command))
            if self._running:
                self._answer(self._decoder.step())

    def _commands(self) -> list[tuple[Any, ...]]:
        commands = [] if self._running else [self._server.receive()]
        while self._server.has_message():
            commands.append(self._server.receive())
        return commands

    def _obey(self, command: str, ticket: int, *arguments: Any) -> dict[int, Any]:
        if command == "submit":
            self._decoder.submit(ticket, *arguments)
            self._running.add(ticket)
            return {}
        if command == "load":
            self._load(*arguments)
        elif command == "cancel" and ticket in self._running:
            self._decoder.cancel(ticket)
        elif command == "interrupt" and self._running:
            return {**self._decoder.interrupt(), ticket: None}
        return {ticket: None}

    def _load(self, folder: Path, step: int) -> None:
        if not self._loaded:
            group = dist.group.WORLD if self._ranks.size > 1 else None
            self._decoder = create_decoder(
                self._spec, folder, self._ranks.device, group, (folder / SEES_IMAGES).exists()
            )
            self._loaded = True
        self._decoder.load_weights(mapped_tensors(folder), step)
        self._ranks.barrier()

    def _answer(self, answers: dict[int, Any]) -> None:
        self._running -= answers.keys()
        if self._ranks.is_first:
            self._server.send((self._decoder.prefilled_tokens if self._loaded else 0, answers))
