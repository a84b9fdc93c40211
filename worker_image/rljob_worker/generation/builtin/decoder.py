"""Continuous batching: sequences join as soon as there is room in the cache, and leave as soon as they end."""

import logging
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from rljob_worker.generation.base import Completion, Request, Sampling
from rljob_worker.generation.builtin.model import GenerationModel
from rljob_worker.generation.builtin.runners import BatchedRunner, PlainRunner, Runner
from rljob_worker.generation.builtin.sampler import draw
from rljob_worker.generation.stopping import stops
from rljob_worker.modeling.loading import context_length

log = logging.getLogger(__name__)

_MAX_RUNNING = 512


@dataclass(eq=False)
class _Sequence:
    ticket: int
    request: Request
    tokens: list[int]
    limit: int  # the length at which it is cut off
    completion: Completion = field(default_factory=Completion)

    @property
    def ended(self) -> bool:
        return self.completion.finish != "interrupted"


class Decoder:
    """The ranks of a tensor group make the same calls in the same order. A ticket names one call of `submit`."""

    def __init__(self, model: GenerationModel, tokenizer: Any, cache_tokens: int, prefill_tokens: int) -> None:
        self._model, self._tokenizer = model, tokenizer
        self._cache_tokens, self._prefill_tokens = cache_tokens, prefill_tokens
        self._version = 0
        self._tickets: dict[int, list[_Sequence]] = {}
        self._waiting: deque[list[_Sequence]] = deque()
        self._running: list[_Sequence] = []
        self._runner = self._new_runner()
        if not model.packs:
            log.warning("%s is not an architecture that the built-in generator can batch", model.config.model_type)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]], version: int) -> None:
        """Unfinished sequences go on afterwards, from their tokens and with nothing cached."""
        self.free_cache()
        self._model.load_weights(weights)
        self._version = version

    def unload(self) -> None:
        """Frees the cache and the weights."""
        self.free_cache()
        self._model.unload()

    def free_cache(self) -> None:
        self._waiting = deque(left for group in self._tickets.values() if (left := [s for s in group if not s.ended]))
        self._running = []
        self._runner = self._new_runner()

    def submit(self, ticket: int, requests: list[Request]) -> None:
        """Raises ValueError, and changes nothing, if a request cannot run."""
        if not requests:
            raise ValueError("there are no requests")
        self._tickets[ticket] = [self._sequence(ticket, request) for request in requests]
        self._waiting.append(list(self._tickets[ticket]))

    def cancel(self, ticket: int) -> None:
        self._tickets.pop(ticket, None)
        self._waiting = deque(group for group in self._waiting if group[0].ticket != ticket)
        self._remove([sequence for sequence in self._running if sequence.ticket == ticket])

    def interrupt(self) -> dict[int, list[Completion]]:
        """Ends everything, with what it has so far."""
        tickets, self._tickets = self._tickets, {}
        self.free_cache()
        return {ticket: [sequence.completion for sequence in group] for ticket, group in tickets.items()}

    @torch.no_grad()
    def step(self) -> dict[int, list[Completion]]:
        """Starts what fits, or else adds a token to every running sequence. Returns the tickets that are done."""
        if admitted := self._admit():
            self._prefill(admitted)
        elif running := self._running:
            last_tokens, positions = [s.tokens[-1] for s in running], [len(s.tokens) - 1 for s in running]
            self._extend(running, self._runner.decode(last_tokens, positions))
        ended = [sequence for sequence in self._running if sequence.ended]
        self._remove(ended)
        done = [t for t in dict.fromkeys(s.ticket for s in ended) if all(s.ended for s in self._tickets[t])]
        return {ticket: [sequence.completion for sequence in self._tickets.pop(ticket)] for ticket in done}

    def _new_runner(self) -> Runner:
        return BatchedRunner(self._model) if self._model.packs else PlainRunner(self._model)

    def _sequence(self, ticket: int, request: Request) -> _Sequence:
        tokens, config = [*request.prompt, *request.generated], self._model.config
        limit = len(request.prompt) + request.sampling.max_new_tokens
        limit = min(limit, context_length(config) or limit)
        if not request.prompt or len(tokens) >= limit:
            raise ValueError(f"a request of {len(tokens)} tokens is empty or leaves no room for another one")
        if min(tokens) < 0 or max(tokens) >= config.get_text_config().vocab_size:
            raise ValueError("a request has a token that is not in the model's vocabulary")
        return _Sequence(ticket, request, tokens, limit)

    def _admit(self) -> list[list[_Sequence]]:
        """Whole groups, so that a prompt is read once. One that overfills the empty cache goes in parts."""
        admitted: list[list[_Sequence]] = []
        rows, length = len(self._running), max((sequence.limit for sequence in self._running), default=0)
        while self._waiting:
            group = self._waiting[0]
            longest = max(length, *(sequence.limit for sequence in group))
            room = min(max(self._cache_tokens // longest, 1), _MAX_RUNNING) - rows
            if len(group) > room and rows:
                break
            admitted.append(group[:room])
            rows, length = rows + len(admitted[-1]), longest
            del group[:room]
            if not group:
                self._waiting.popleft()
        if admitted:
            self._runner.reserve(rows, length)
        return admitted

    def _prefill(self, groups: list[list[_Sequence]]) -> None:
        chunks: list[list[_Sequence]] = []
        size = 0
        for group in groups:
            tokens = len(group[0].request.prompt) + sum(len(s.tokens) - len(s.request.prompt) for s in group)
            if not chunks or size + tokens > self._prefill_tokens:
                chunks.append([])
                size = 0
            chunks[-1] += group
            size += tokens
        for sequences in chunks:
            logits = self._runner.prefill(len(self._running), [sequence.tokens for sequence in sequences])
            self._running += sequences
            self._extend(sequences, logits)

    def _extend(self, sequences: list[_Sequence], logits: Tensor) -> None:
        by_sampling: dict[Sampling, list[int]] = {}
        for row, sequence in enumerate(sequences):
            by_sampling.setdefault(sequence.request.sampling, []).append(row)
        for sampling, rows in by_sampling.items():
            keys = [(sequences[row].request.seed, len(sequences[row].tokens)) for row in rows]
            tokens, logprobs = draw(logits if len(by_sampling) == 1 else logits[rows], sampling, keys)
            for row, token, logprob in zip(rows, tokens.tolist(), logprobs.tolist(), strict=True):
                self._append(sequences[row], token, logprob)

    def _append(self, sequence: _Sequence, token: int, logprob: float) -> None:
        completion, sampling = sequence.completion, sequence.request.sampling
        sequence.tokens.append(token)
        completion.token_ids.append(token)
        completion.logprobs.append(logprob)
        completion.versions.append(self._version)
        if stops(sequence.tokens, len(sequence.request.prompt), sampling, self._tokenizer):
            completion.finish = "stop"
        elif len(sequence.tokens) >= sequence.limit:
            completion.finish = "length"

    def _remove(self, sequences: list[_Sequence]) -> None:
        """The last running sequence moves into each row that falls free."""
        for row in sorted(map(self._running.index, sequences), reverse=True):
            last = self._running.pop()
            if row < len(self._running):
                self._runner.move(len(self._running), row, len(last.tokens))
                self._running[row] = last
