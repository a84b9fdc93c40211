"""Two ways to get the running sequences' next logits: batched over our cache, or plainly for any architecture."""

from inspect import signature
from typing import Any, Protocol

import torch
from torch import Tensor

from rljob_worker.generation.builtin.cache import Cache, Decode, Prefill
from rljob_worker.generation.builtin.model import GenerationModel
from rljob_worker.modeling.attention import Attends
from rljob_worker.modeling.packing import lay_out


class Runner(Protocol):
    """Sequences occupy rows 0, 1, 2 and so on."""

    def reserve(self, rows: int, length: int) -> None: ...

    def prefill(self, first_row: int, sequences: list[list[int]]) -> Tensor:
        """Reads new sequences into consecutive rows."""

    def decode(self, tokens: list[int], positions: list[int]) -> Tensor:
        """Reads one more token into each row."""

    def move(self, source: int, target: int, length: int) -> None: ...


class BatchedRunner:
    def __init__(self, model: GenerationModel) -> None:
        self._model = model
        self._cache = Cache()
        self.reserve, self.move = self._cache.reserve, self._cache.move

    def prefill(self, first_row: int, sequences: list[list[int]]) -> Tensor:
        tokens, positions, segments, paths = lay_out([torch.tensor(ids) for ids in sequences])
        sources, lengths = torch.cat(paths), torch.tensor([len(ids) for ids in sequences])
        rows, lasts = first_row + torch.repeat_interleave(lengths), sources[lengths.cumsum(0) - 1]
        tokens, positions, sources, rows = (t.to(self._model.device) for t in (tokens, positions, sources, rows))
        attends = Prefill(self._cache, segments, sources, rows, positions[0, sources])
        return self._logits(self._hidden(tokens, positions, attends)[lasts])

    def decode(self, tokens: list[int], positions: list[int]) -> Tensor:
        inputs = torch.tensor([tokens, positions], device=self._model.device)
        return self._logits(self._hidden(inputs[:1], inputs[1:], Decode(self._cache, inputs[1], max(positions) + 1)))

    def _hidden(self, tokens: Tensor, positions: Tensor, attends: Attends) -> Tensor:
        body = self._model.module.base_model
        hidden: Tensor = body(tokens, position_ids=positions, segments=attends, use_cache=False).last_hidden_state
        return hidden[0]

    def _logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self._model.module.get_output_embeddings()(hidden)
        return logits.float()


class PlainRunner:
    """One sequence at a time, through the model's own attention and cache."""

    def __init__(self, model: GenerationModel) -> None:
        self._model = model
        self._caches: dict[int, Any] = {}
        # Older transformers, and models with code of their own, have the other name.
        self._cache_name = "cache" if "cache" in signature(model.module.forward).parameters else "past_key_values"

    def reserve(self, rows: int, length: int) -> None:
        self._caches = {row: cache for row, cache in self._caches.items() if row < rows}

    def prefill(self, first_row: int, sequences: list[list[int]]) -> Tensor:
        return torch.stack([self._read(row, ids, None) for row, ids in enumerate(sequences, first_row)])

    def decode(self, tokens: list[int], positions: list[int]) -> Tensor:
        return torch.stack([self._read(row, [token], self._caches[row]) for row, token in enumerate(tokens)])

    def move(self, source: int, target: int, length: int) -> None:
        self._caches[target] = self._caches.pop(source)

    def _read(self, row: int, ids: list[int], cache: Any) -> Tensor:
        tokens = torch.tensor([ids], device=self._model.device)
        output = self._model.module(tokens, use_cache=True, **{self._cache_name: cache})
        self._caches[row] = getattr(output, self._cache_name)
        logits: Tensor = output.logits[0, -1].float()
        return logits
