"""Generation for any architecture."""

from bisect import bisect_right
from inspect import signature
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from rljob_worker.generation.builtin.model import GenerationModel
from rljob_worker.generation.builtin.prefixes import Prefixes
from rljob_worker.generation.builtin.sequence import Sequence
from rljob_worker.modeling.longrope import switch_of
from rljob_worker.runtime.devices import upload


class _Past(NamedTuple):
    length: int = 0
    cache: Any = None


class PlainRunner:
    """One sequence at a time, through the model's own attention and cache. A kept cache serves one later request."""

    def __init__(self, model: GenerationModel, cache_tokens: int) -> None:
        self._model, self._cache_tokens, self._switch = model, cache_tokens, switch_of(model.config)
        self._pasts: dict[Sequence, _Past] = {}
        self._kept = Prefixes[_Past]()
        self.forget = self._kept.clear
        # Older transformers, and models with code of their own, have the other name.
        self._cache_name = "cache" if "cache" in signature(model.module.forward).parameters else "past_key_values"

    @property
    def cache_bytes(self) -> int:
        return sum(layer.keys.nbytes + layer.values.nbytes for past in self._kept for layer in past.cache.layers)

    def room(self, group: list[Sequence]) -> int:
        return bisect_right(list(accumulate(sequence.limit for sequence in group)), self._left())

    def seat(self, group: list[Sequence]) -> None:
        for sequence in group:
            self._pasts[sequence] = self._kept.take(sequence.tokens[:-1]) or _Past()
        while self._kept and sum(past.length for past in self._kept) > self._left():
            self._kept.drop_oldest()

    def release(self, sequence: Sequence) -> None:
        past = self._pasts.pop(sequence)
        if sequence.request.keep and sequence.ended and _takes_many_tokens(past.cache):
            self._kept.add(sequence.tokens[:-1], past)

    def known(self, group: list[Sequence]) -> int:
        return min(self._past(sequence).length for sequence in group)

    def prefill(self, groups: list[list[Sequence]]) -> tuple[Tensor, int]:
        sequences = [sequence for group in groups for sequence in group]
        count = sum(len(sequence.tokens) - self._past(sequence).length for sequence in sequences)
        return self.decode(sequences), count

    def decode(self, sequences: list[Sequence]) -> Tensor:
        return torch.stack([self._read(sequence) for sequence in sequences])

    def _left(self) -> int:
        return self._cache_tokens - sum(sequence.limit for sequence in self._pasts)

    def _past(self, sequence: Sequence) -> _Past:
        past = self._pasts[sequence]
        # Past its switch, a longrope model encodes the earlier positions differently too.
        switches = self._switch is not None and past.length <= self._switch < len(sequence.tokens)
        return _Past() if switches or past.cache is None else past

    def _read(self, sequence: Sequence) -> Tensor:
        length, cache = self._past(sequence)
        tokens = upload(torch.tensor([sequence.tokens[length:]]), self._model.device)
        output = self._model.module(tokens, use_cache=True, **{self._cache_name: cache})
        self._pasts[sequence] = _Past(len(sequence.tokens), getattr(output, self._cache_name))
        logits: Tensor = output.logits[0, -1].float()
        return logits


def _takes_many_tokens(cache: Any) -> bool:
    """Whether it is plain keys and values. A recurrent layer may go on from its state only one token at a time."""
    plain = DynamicLayer, DynamicSlidingWindowLayer
    return type(cache) is DynamicCache and all(type(layer) in plain and layer.is_initialized for layer in cache.layers)
