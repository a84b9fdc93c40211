"""Splits a batch among data-parallel ranks and into micro-batches. It reads no tokens but through the outline."""

import math
from dataclasses import dataclass

from rljob_worker.core.batch import Batch
from rljob_worker.core.share import outline_of
from rljob_worker.modeling.outputs import Head

MicroBatch = list[int]  # indices of sequences


@dataclass
class _Piece:
    """Sequences that go into a micro-batch together."""

    members: list[int]
    tokens: int
    longest: int


def split(batch: Batch, head: Head, ranks: int, max_tokens: int, packed: bool = True) -> list[list[MicroBatch]]:
    """Each rank's micro-batches. Ranks get about equal numbers of tokens; one may get none at all."""
    outline = outline_of(batch)
    # What comes after the last position that the head reads is not computed.
    lengths = (batch.lengths if head == "score" else outline.last_loss.clamp(min=1)).tolist()
    prefixes = outline.group_prefix.tolist()
    # A group is cut, and its prompt computed again, only to fit the budget or to give every rank work.
    limit = min(max_tokens, math.ceil(sum(lengths) / ranks)) if packed else 0
    pieces: list[_Piece] = []
    for members in batch.group_members():
        shared = min(min(prefixes[member], lengths[member]) for member in members) if packed else 0
        pieces += _cut(members, lengths, shared, math.inf if batch.whole_groups else limit)

    shares: list[list[_Piece]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for piece in sorted(pieces, key=lambda piece: -piece.tokens):
        rank = loads.index(min(loads))
        shares[rank].append(piece)
        loads[rank] += piece.tokens
    common = min([outline.batch_prefix, *lengths]) if packed else 0
    return [_fill(share, max_tokens, packed, common) for share in shares]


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
    with_room: list[_Piece] = []  # else thousands of long sequences would each try every bin
    smallest = _Piece([0], min((piece.tokens for piece in pieces), default=0), 0)
    for piece in pieces:
        place = next((place for place, candidate in enumerate(with_room) if fits(candidate, piece)), len(with_room))
        if place == len(with_room):
            bins.append(piece)
            with_room.append(piece)
        else:
            _add(with_room[place], piece)
            with_room[place].tokens -= common
        if not fits(with_room[place], smallest):
            del with_room[place]
    return [sorted(filled.members) for filled in bins]


def _add(into: _Piece, piece: _Piece) -> None:
    into.members += piece.members
    into.tokens += piece.tokens
    into.longest = max(into.longest, piece.longest)
