"""Sequences without padding, and the tensors that algorithms attach to them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from rljob_worker.core.records import Image, Tokens
from rljob_worker.core.runs import positions_of_runs, take_runs
from rljob_worker.runtime.devices import upload

_CACHED = ("sequence_of_token", "loss_lengths")


@dataclass(frozen=True)
class Batch:
    """A per-token tensor has one value for each token with a loss, in order. A per-sequence tensor has one each.

    Sequences with the same number in `groups` share a prompt, which is computed once where they meet in a
    micro-batch. With `whole_groups`, as for preference pairs, a loss always sees a group's sequences together.
    """

    tokens: Tensor
    loss_mask: Tensor
    lengths: Tensor
    groups: Tensor
    whole_groups: bool = False
    per_token: dict[str, Tensor] = field(default_factory=dict)
    per_sequence: dict[str, Tensor] = field(default_factory=dict)
    # For each of `tokens`, the experts that the generator chose: [tokens, layers, choices], with -1 where unknown.
    experts: Tensor | None = None
    images: tuple[tuple[Image, ...], ...] = ()  # per sequence, unless none has any

    @classmethod
    def of(cls, groups: Sequence[Sequence[Tokens]], whole_groups: bool = False) -> Self:
        sequences = list(chain.from_iterable(groups))
        if any(not sequence.ids or sequence.loss_mask[0] for sequence in sequences):
            raise ValueError("every sequence must start with a token that has no loss")
        return cls(
            tokens=torch.tensor(list(chain.from_iterable(s.ids for s in sequences)), dtype=torch.long),
            loss_mask=torch.tensor(list(chain.from_iterable(s.loss_mask for s in sequences)), dtype=torch.bool),
            lengths=torch.tensor([len(sequence.ids) for sequence in sequences], dtype=torch.long),
            groups=torch.tensor([number for number, group in enumerate(groups) for _ in group], dtype=torch.long),
            whole_groups=whole_groups,
            images=tuple(s.images for s in sequences) if any(s.images for s in sequences) else (),
        )

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def sequence_of_token(self) -> Tensor:
        """Per token: the index of its sequence."""
        return torch.repeat_interleave(self._held(self.loss_lengths))

    @cached_property
    def loss_lengths(self) -> Tensor:
        """Per sequence: how many of its tokens have a loss."""
        return F.pad(self.loss_mask.cumsum(0), (1, 0))[F.pad(self.lengths.cumsum(0), (1, 0))].diff()

    def sum_per_sequence(self, per_token: Tensor) -> Tensor:
        return per_token.new_zeros(len(self)).index_add(0, self.sequence_of_token, per_token)

    def spread(self, per_sequence: Tensor) -> Tensor:
        """Per token: its sequence's value."""
        return per_sequence[self.sequence_of_token]

    def with_per_token(self, **tensors: Tensor) -> Self:
        return self._with(per_token=self.per_token | _checked(tensors, len(self.sequence_of_token)))

    def with_per_sequence(self, **tensors: Tensor) -> Self:
        return self._with(per_sequence=self.per_sequence | _checked(tensors, len(self)))

    def token_indices(self, sequences: Sequence[int] | Tensor) -> Tensor:
        """Where these sequences' values are in a per-token tensor."""
        return positions_of_runs(self._held(self.loss_lengths), self._indices(sequences))

    def select(self, sequences: Sequence[int] | Tensor) -> Self:
        """The sequences with these indices, in this order."""
        chosen = self._indices(sequences)
        tokens, loss_mask = take_runs([self.tokens, self.loss_mask], self._held(self.lengths), chosen)
        per_token = take_runs(list(self.per_token.values()), self._held(self.loss_lengths), chosen)
        selected = replace(
            self,
            tokens=tokens,
            loss_mask=loss_mask,
            per_token=dict(zip(self.per_token, per_token, strict=True)),
            experts=None if self.experts is None else take_runs([self.experts], self._held(self.lengths), chosen)[0],
            images=tuple(self.images[index] for index in chosen.tolist()) if self.images else (),
            **self._facts_of(chosen),
        )
        vars(selected)["loss_lengths"] = self.loss_lengths[chosen]
        return selected

    def group_members(self) -> list[list[int]]:
        """Each group's sequence indices."""
        members: dict[int, list[int]] = {}
        for index, group in enumerate(self.groups.tolist()):
            members.setdefault(group, []).append(index)
        return list(members.values())

    def to(self, device: torch.device) -> Self:
        moved = replace(
            self,
            tokens=upload(self.tokens, device),
            loss_mask=upload(self.loss_mask, device),
            lengths=upload(self.lengths, device),
            groups=upload(self.groups, device),
            per_token={name: upload(values, device) for name, values in self.per_token.items()},
            per_sequence={name: upload(values, device) for name, values in self.per_sequence.items()},
        )
        # A size that depends on values would be waited for, if it were worked out on a GPU.
        vars(moved).update({name: upload(getattr(self, name), device) for name in _CACHED})
        return moved

    def _held(self, counts: Tensor) -> Tensor:
        """Per sequence: how many of so many tokens are in this rank's tensors."""
        return counts

    def _facts_of(self, chosen: Tensor) -> dict[str, Any]:
        per_sequence = {name: values[chosen] for name, values in self.per_sequence.items()}
        return {"lengths": self.lengths[chosen], "groups": self.groups[chosen], "per_sequence": per_sequence}

    def _with(self, **changes: Any) -> Self:
        changed = replace(self, **changes)
        vars(changed).update({name: vars(self)[name] for name in _CACHED if name in vars(self)})
        return changed

    def _indices(self, sequences: Sequence[int] | Tensor) -> Tensor:
        return upload(torch.as_tensor(sequences, dtype=torch.long), self.lengths.device)


def _checked(tensors: dict[str, Tensor], length: int) -> dict[str, Tensor]:
    for name, values in tensors.items():
        if len(values) != length:
            raise ValueError(f"{name} has {len(values)} values, but the batch needs {length}")
    return tensors
