"""Continuous batching: sequences join as soon as there is room in the cache, and leave as soon as they end."""

import logging
from collections import deque
from collections.abc import Iterable
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from rljob_worker.generation.base import Completion, Request
from rljob_worker.generation.builtin.batched_runner import BatchedRunner
from rljob_worker.generation.builtin.model import GenerationModel
from rljob_worker.generation.builtin.plain_runner import PlainRunner
from rljob_worker.generation.builtin.runner import Runner
from rljob_worker.generation.builtin.sampler import draw
from rljob_worker.generation.builtin.sequence import Sequence
from rljob_worker.generation.stopping import stops
from rljob_worker.modeling.loading import context_length
from rljob_worker.runtime.devices import upload

log = logging.getLogger(__name__)

_MAX_RUNNING = 512
_KNOWN_PER_READ = 16  # so many cached tokens take about the memory of one that is read: one layer's keys are gathered


class Decoder:
    """The ranks of a tensor group make the same calls in the same order. A ticket names one call of `submit`."""

    def __init__(
        self,
        model: GenerationModel,
        tokenizer: Any,
        cache_tokens: int,
        prefill_tokens: int,
        most_states: int | None = None,
    ) -> None:
        self._model, self._tokenizer = model, tokenizer
        self._cache_tokens, self._prefill_tokens, self._most_states = cache_tokens, prefill_tokens, most_states
        self.prefilled_tokens = 0  # all that it has read other than by decoding
        self._version = 0
        self._tickets: dict[int, list[Sequence]] = {}
        self._waiting: deque[list[Sequence]] = deque()
        self._running: list[Sequence] = []
        self._runner = self._new_runner()
        if not model.packs:
            log.warning("%s is not an architecture that the built-in generator can batch", model.config.model_type)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]], version: int) -> None:
        """Unfinished sequences go on afterwards, from their tokens and with nothing cached."""
        self._start_over()
        self._model.load_weights(weights)
        self._version = version

    def unload(self) -> None:
        """Frees the cache and the weights."""
        self._start_over()
        self._runner = self._new_runner()
        self._model.unload()

    @property
    def wants_adapters_apart(self) -> bool:
        """Merged into a 16-bit weight, most of a young adapter would be rounded away."""
        return self._model.packs and self._model.dtype != torch.float32

    @property
    def nbytes(self) -> int:
        """What `unload` would free."""
        return self._model.nbytes + self._runner.cache_bytes

    def submit(self, ticket: int, requests: list[Request]) -> None:
        """Raises ValueError, and changes nothing, if a request cannot run."""
        if not requests:
            raise ValueError("there are no requests")
        self._tickets[ticket] = [self._sequence(ticket, request) for request in requests]
        self._waiting += _groups(self._tickets[ticket])

    def cancel(self, ticket: int) -> None:
        self._tickets.pop(ticket, None)
        self._waiting = deque(group for group in self._waiting if group[0].ticket != ticket)
        self._remove([sequence for sequence in self._running if sequence.ticket == ticket])

    def interrupt(self) -> dict[int, list[Completion]]:
        """Ends everything, with what it has so far."""
        tickets, self._tickets = self._tickets, {}
        self._start_over()
        return {ticket: [sequence.completion for sequence in group] for ticket, group in tickets.items()}

    @torch.no_grad()
    def step(self) -> dict[int, list[Completion]]:
        """Starts what fits, or else adds a token to every running sequence. Returns the tickets that are done."""
        if admitted := self._admit():
            self._prefill(admitted)
        elif self._running:
            self._extend(self._running, self._runner.decode(self._running))
        ended = [sequence for sequence in self._running if sequence.ended]
        self._remove(ended)
        self._switch_encodings()
        done = [t for t in dict.fromkeys(s.ticket for s in ended) if all(s.ended for s in self._tickets[t])]
        return {ticket: [sequence.completion for sequence in self._tickets.pop(ticket)] for ticket in done}

    def _is_long(self, tokens: list[int]) -> bool:
        return len(tokens) > (self._model.switch or len(tokens))

    def _switch_encodings(self) -> None:
        """A sequence that has grown past the model's switch is read again from its start."""
        for sequence in [each for each in self._running if each.long != self._is_long(each.tokens)]:
            self._remove([sequence])
            sequence.long = True
            self._waiting.appendleft([sequence])

    def _start_over(self) -> None:
        self._waiting = deque(chain.from_iterable(map(_groups, self._tickets.values())))
        self._remove(list(self._running))
        self._runner.forget()

    def _new_runner(self) -> Runner:
        if self._model.packs:
            return BatchedRunner(self._model, self._cache_tokens, self._most_states)
        return PlainRunner(self._model, self._cache_tokens)

    def _sequence(self, ticket: int, request: Request) -> Sequence:
        tokens, config = [*request.prompt, *request.generated], self._model.config
        limit = len(request.prompt) + request.sampling.max_new_tokens
        limit = min(limit, context_length(config) or limit)
        if not request.prompt or len(tokens) >= limit:
            raise ValueError(f"a request of {len(tokens)} tokens is empty or leaves no room for another one")
        if min(tokens) < 0 or max(tokens) >= config.get_text_config().vocab_size:
            raise ValueError("a request has a token that is not in the model's vocabulary")
        if request.images and not (self._model.sight and self._model.sight.placeholder in request.prompt):
            raise ValueError("a request has images, but the model sees none, or the prompt has no place for them")
        if request.experts_from is not None and not self._model.routes:
            raise ValueError(f"the generator cannot tell which experts a {config.model_type} model chooses")
        return Sequence(ticket, request, tokens, limit, long=self._is_long(tokens))

    def _admit(self) -> list[list[Sequence]]:
        """Whole groups, so that a prompt is read once. One that overfills the empty cache goes in parts."""
        admitted: list[list[Sequence]] = []
        rows = len(self._running)
        while self._waiting:
            group = self._waiting[0]
            room = min(self._runner.room(group), _MAX_RUNNING - rows)
            if len(group) > room and rows:
                break
            admitted.append(group[: max(room, 1)])
            self._runner.seat(admitted[-1])
            rows += len(admitted[-1])
            del group[: len(admitted[-1])]
            if not group:
                self._waiting.popleft()
        return admitted

    def _prefill(self, groups: list[list[Sequence]]) -> None:
        chunks: list[list[list[Sequence]]] = []
        size = 0
        for group in groups:
            tokens = len(group[0].request.prompt) + sum(len(s.tokens) - len(s.request.prompt) for s in group)
            known = self._runner.known(group)
            tokens += known * len(group) // _KNOWN_PER_READ - known
            if not chunks or size + tokens > self._prefill_tokens:
                chunks.append([])
                size = 0
            chunks[-1].append(group)
            size += tokens
        for chunk in chunks:
            sequences = [sequence for group in chunk for sequence in group]
            self._running += sequences
            logits, count = self._runner.prefill(chunk)
            self.prefilled_tokens += count
            self._extend(sequences, logits)

    def _extend(self, sequences: list[Sequence], logits: Tensor) -> None:
        by_sampling: dict[tuple[float, ...], list[int]] = {}
        for row, sampling in enumerate(sequence.request.sampling for sequence in sequences):
            by_sampling.setdefault((sampling.temperature, sampling.top_p, sampling.top_k), []).append(row)
        drawn, barred = [], self._model.sight.placeholder if self._model.sight else None
        for rows in by_sampling.values():
            sampling = sequences[rows[0]].request.sampling
            keys = [(sequences[row].request.seed, len(sequences[row].tokens)) for row in rows]
            own = logits if len(by_sampling) == 1 else logits[upload(torch.tensor(rows), logits.device)]
            drawn.append(torch.stack([column.double() for column in draw(own, sampling, keys, barred)], 1))
        # The one place where decoding waits for the device.
        for row, (token, logprob) in zip(chain(*by_sampling.values()), torch.cat(drawn).tolist(), strict=True):
            self._append(sequences[row], int(token), logprob)

    def _append(self, sequence: Sequence, token: int, logprob: float) -> None:
        completion, sampling = sequence.completion, sequence.request.sampling
        sequence.tokens.append(token)
        completion.token_ids.append(token)
        completion.logprobs.append(logprob)
        completion.versions.append(self._version)
        if stops(sequence.tokens, len(sequence.request.prompt), sampling, self._tokenizer):
            completion.finish = "stop"
        elif len(sequence.tokens) >= sequence.limit:
            completion.finish = "length"

    def _remove(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            self._running.remove(sequence)
            self._runner.release(sequence)


def _groups(sequences: list[Sequence]) -> list[list[Sequence]]:
    """The unfinished ones. Those to keep go alone, and find what they have in common in the cache."""
    left = [sequence for sequence in sequences if not sequence.ended]
    alike: dict[tuple[Any, ...], list[Sequence]] = {}
    for sequence in left:
        if not sequence.request.keep:
            alike.setdefault((sequence.long, sequence.request.images), []).append(sequence)
    return [*([sequence] for sequence in left if sequence.request.keep), *alike.values()]
