"""Sequences without padding, and the tensors that algorithms attach to them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Self

import torch
from torch import Tensor

from rljob_worker.core.records import Tokens
from rljob_worker.runtime.devices import upload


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
        )

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def sequence_of_token(self) -> Tensor:
        """Per token: the index of its sequence."""
        return torch.repeat_interleave(self.lengths)[self.loss_mask]

    @cached_property
    def loss_lengths(self) -> Tensor:
        """Per sequence: how many of its tokens have a loss."""
        return torch.bincount(self.sequence_of_token, minlength=len(self))

    def sum_per_sequence(self, per_token: Tensor) -> Tensor:
        return per_token.new_zeros(len(self)).index_add(0, self.sequence_of_token, per_token)

    def spread(self, per_sequence: Tensor) -> Tensor:
        """Per token: its sequence's value."""
        return per_sequence[self.sequence_of_token]

    def with_per_token(self, **tensors: Tensor) -> Self:
        return replace(self, per_token=self.per_token | _checked(tensors, len(self.sequence_of_token)))

    def with_per_sequence(self, **tensors: Tensor) -> Self:
        return replace(self, per_sequence=self.per_sequence | _checked(tensors, len(self)))

    def token_indices(self, sequences: Sequence[int] | Tensor) -> Tensor:
        """Where these sequences' values are in a per-token tensor."""
        return _ranges(self.loss_lengths, self._indices(sequences))

    def select(self, sequences: Sequence[int] | Tensor) -> Self:
        """The sequences with these indices, in this order."""
        chosen = self._indices(sequences)
        positions, with_loss = _ranges(self.lengths, chosen), self.token_indices(chosen)
        return replace(
            self,
            tokens=self.tokens[positions],
            loss_mask=self.loss_mask[positions],
            lengths=self.lengths[chosen],
            groups=self.groups[chosen],
            per_token={name: values[with_loss] for name, values in self.per_token.items()},
            per_sequence={name: values[chosen] for name, values in self.per_sequence.items()},
        )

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
        # Their sizes depend on the values, so working them out on a GPU would wait for it.
        vars(moved).update(
            {name: upload(getattr(self, name), device) for name in ("sequence_of_token", "loss_lengths")}
        )
        return moved

    def _indices(self, sequences: Sequence[int] | Tensor) -> Tensor:
        return upload(torch.as_tensor(sequences, dtype=torch.long), self.lengths.device)


def _checked(tensors: dict[str, Tensor], length: int) -> dict[str, Tensor]:
    for name, values in tensors.items():
        if len(values) != length:
            raise ValueError(f"{name} has {len(values)} values, but the batch needs {length}")
    return tensors


def _ranges(lengths: Tensor, chosen: Tensor) -> Tensor:
    """The positions of the chosen runs, in a tensor made of runs of these lengths."""
    sizes = lengths[chosen]
    shifts = (lengths.cumsum(0) - lengths)[chosen] - (sizes.cumsum(0) - sizes)
    return torch.arange(int(sizes.sum()), device=lengths.device) + shifts.repeat_interleave(sizes)
