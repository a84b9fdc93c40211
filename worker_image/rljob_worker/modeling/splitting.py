"""Splits a batch among data-parallel ranks and into micro-batches, and joins the outputs again."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from rljob_worker.core.batch import Batch
from rljob_worker.modeling.outputs import OUTPUT_NAMES, Head, Outputs
from rljob_worker.modeling.packing import common_prefix, model_inputs

MicroBatch = list[int]  # indices of sequences


@dataclass
class _Piece:
    """Sequences that go into a micro-batch together."""

    members: list[int]
    tokens: int
    longest: int


def split(batch: Batch, head: Head, ranks: int, max_tokens: int, packed: bool = True) -> list[list[MicroBatch]]:
    """Each rank's micro-batches. Ranks get about equal numbers of tokens; one may get none at all."""
    sequences = [tokens for tokens, _ in model_inputs(batch, head)]
    lengths = [len(sequence) for sequence in sequences]
    # A group is cut, and its prompt computed again, only to fit the budget or to give every rank work.
    limit = min(max_tokens, math.ceil(sum(lengths) / ranks)) if packed else 0
    pieces: list[_Piece] = []
    for members in batch.group_members():
        shared = common_prefix([sequences[member] for member in members]) if packed else 0
        pieces += _cut(members, lengths, shared, math.inf if batch.whole_groups else limit)

    shares: list[list[_Piece]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for piece in sorted(pieces, key=lambda piece: -piece.tokens):
        rank = loads.index(min(loads))
        shares[rank].append(piece)
        loads[rank] += piece.tokens
    common = common_prefix(sequences) if packed and sequences else 0  # such as a system prompt
    return [_fill(share, max_tokens, packed, common) for share in shares]


def join(batch: Batch, parts: Iterable[tuple[MicroBatch, Outputs]]) -> Outputs:
    """The outputs of all of a batch's micro-batches, in the batch's order."""
    micro_batches, outputs = zip(*parts, strict=True)
    order = torch.tensor([index for micro_batch in micro_batches for index in micro_batch])
    by_sequence, by_token = order.argsort(), batch.token_indices(order).argsort()
    joined = {name: torch.cat([getattr(part, name) for part in outputs]) for name in OUTPUT_NAMES}
    return Outputs(
        **{
            name: values[by_sequence if name == "scores" else by_token]
            for name, values in joined.items()
            if len(values)
        }
    )


def _cut(members: list[int], lengths: list[int], shared: int, limit: float) -> list[_Piece]:
    pieces: list[_Piece] = []
    for member in members:
        own = lengths[member] - shared
        if not pieces or pieces[-1].tokens + own > limit:
            pieces.append(_Piece([], shared, 0))
        _add(pieces[-1], _Piece([member], own, lengths[member]))
    return pieces


def _fill(pieces: list[_Piece], max_tokens: int, packed: bool, common: int) -> list[MicroBatch]:
    def fits(into: _Piece, piece: _Piece) -> bool:
        if packed:
            return into.tokens + piece.tokens - common <= max_tokens
        return (len(into.members) + len(piece.members)) * max(into.longest, piece.longest) <= max_tokens

    bins: list[_Piece] = []
    for piece in pieces:
        into = next((candidate for candidate in bins if fits(candidate, piece)), None)
        if into is None:
            bins.append(piece)
        else:
            _add(into, piece)
            into.tokens -= common
    return [sorted(filled.members) for filled in bins]


def _add(into: _Piece, piece: _Piece) -> None:
    into.members += piece.members
    into.tokens += piece.tokens
    into.longest = max(into.longest, piece.longest)
