"""Lays sequences out as one row of a model's inputs, in which a prefix that they share stands once."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from rljob_worker.core.outline import common_prefix
from rljob_worker.core.records import Image
from rljob_worker.modeling.attention import Segments
from rljob_worker.modeling.paths import Run, paths_of, places
from rljob_worker.modeling.vision import Sight


class Input(NamedTuple):
    tokens: Tensor
    images: tuple[Image, ...] = ()


@dataclass(frozen=True)
class Row:
    tokens: Tensor  # [1, tokens]
    positions: Tensor  # [1, tokens], or [axes, 1, tokens] for a model that places an image's tokens in the plane
    segments: Segments
    paths: list[Tensor]  # each sequence's places in the row
    pixels: dict[str, Tensor]  # the model's keywords for the row's images


class _Unlike(NamedTuple):
    """Why equal tokens may not be the same: those from `start` on, which up to `end` are shared whole or not at all."""

    reason: tuple[bytes, ...] = ()
    start: int = 1 << 62
    end: int = 0


def lay_out(sequences: Sequence[Input], sight: Sight | None = None, switch: int | None = None) -> Row:
    """In alphabetical order, no earlier sequence has more in common with one than its neighbour has."""
    arrays = [sequence.tokens.numpy() for sequence in sequences]
    unlike = [_unlike(sequence, sight, switch) for sequence in sequences]
    order = sorted(range(len(arrays)), key=lambda index: (unlike[index].reason, arrays[index].astype(">u4").tobytes()))
    shared = [0]
    for one, other in pairwise(order):
        count = common_prefix([arrays[one], arrays[other]])
        whole = unlike[one].reason == unlike[other].reason and count >= unlike[other].end
        shared.append(count if whole else min(count, unlike[one].start, unlike[other].start))
    laid = [(sequences[index], count) for index, count in zip(order, shared, strict=True)]
    runs = tuple(Run(len(sequence.tokens) - count, count) for sequence, count in laid)
    tokens = torch.cat([sequence.tokens[count:] for sequence, count in laid])
    by_index = dict(zip(order, map(places, paths_of(runs)), strict=True))
    paths = [by_index[index] for index in range(len(sequences))]

    positions = [torch.arange(len(sequence.tokens)) for sequence, _ in laid]
    pixels: dict[str, Tensor] = {}
    blocks: tuple[range, ...] = ()
    shown = [sequences[index].images for index, count in zip(order, shared, strict=True) if count < unlike[index].end]
    if sight and (images := [image for each in shown for image in each]):
        pixels, blocks = sight.pixels(images), sight.blocks(tokens)
        positions = sight.positions([sequence for sequence, _ in laid], images, pixels) or positions
    own = [
        ~each[..., count:] if switch and len(sequence.tokens) > switch else each[..., count:]
        for each, (sequence, count) in zip(positions, laid, strict=True)
    ]
    return Row(tokens[None], torch.cat(own, -1).unsqueeze(-2), Segments(runs, blocks), paths, pixels)


def _unlike(sequence: Input, sight: Sight | None, switch: int | None) -> _Unlike:
    unlike = _Unlike()
    if sequence.images:
        if sight is None:
            raise ValueError("a sequence has images, but the model was built without its vision tower")
        span = sight.span(sequence.tokens)
        unlike = _Unlike(tuple(image.digest for image in sequence.images), span.start, span.stop)
    if switch and len(sequence.tokens) > switch:
        return _Unlike((b"long", *unlike.reason), 0, unlike.end)
    return unlike
