"""Shortens a row's text and leaves its images whole."""

from bisect import bisect_left
from collections.abc import Callable, Sequence

from rljob_worker.core.records import Tokens

# With less, the cut would take the chat template's own tokens.
_MIN_TEXT_TOKENS = 16
# Stands for a token's position. No tokenizer has such an id.
_POSITION = 1 << 40


def around_images(
    sequences: Sequence[Tokens],
    runs: Sequence[range],
    limit: int,
    shorten: Callable[[Sequence[Tokens], int], tuple[Tokens, ...]],
) -> tuple[Tokens, ...]:
    """`runs` are the images' tokens, alike in all the sequences. An image after the cut at the end goes with it."""
    in_images = {position for run in runs for position in run}
    if limit - len(in_images) < _MIN_TEXT_TOKENS:
        return ()
    texts = []
    for sequence in sequences:
        positions = [position for position in range(len(sequence.ids)) if position not in in_images]
        # The first keeps its id, by which a BOS is known.
        ids = [_POSITION + position if position else sequence.ids[0] for position in positions]
        texts.append(Tokens(ids, [sequence.loss_mask[position] for position in positions]))
    cut = []
    for sequence, whole, text in zip(sequences, texts, shorten(texts, limit - len(in_images)), strict=True):
        kept = [max(0, token - _POSITION) for token in text.ids]
        end = len(sequence.ids) if text.ids[-1] == whole.ids[-1] else kept[-1]
        shown = bisect_left([run.start for run in runs], end)
        kept = sorted({*kept, *(position for run in runs[:shown] for position in run)})
        ids, mask = ([values[position] for position in kept] for values in (sequence.ids, sequence.loss_mask))
        cut.append(Tokens(ids, list(map(bool, mask)), sequence.images[:shown]))
    return tuple(cut)
