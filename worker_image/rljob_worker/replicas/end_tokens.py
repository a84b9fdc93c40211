"""Finds the tokens with which a dataset teaches a model to end its turn."""

import math
from collections import Counter
from collections.abc import Collection
from itertools import groupby
from operator import itemgetter

from rljob_worker.core.records import Tokens, derive_seed
from rljob_worker.data.dataset import Dataset

_ROWS_READ = 2048


def taught_end_tokens(dataset: Dataset, marks: Collection[int]) -> set[int]:
    """`marks` are the tokenizer's added tokens. One that also stands inside turns, as `</think>` does, is no end.

    Only a row's final turn counts: gpt-oss closes earlier ones with the token that also closes its reasoning.
    """
    count = len(dataset)
    rows = range(count) if count <= _ROWS_READ else {derive_seed("end", n) % count for n in range(_ROWS_READ)}
    sequences = [sequence for row in rows for sequence in dataset[row].sequences]
    cut_length = max(len(each.ids) for each in sequences) if dataset.counts.get("truncated") else math.inf
    inside: Counter[int] = Counter()
    last: Counter[int] = Counter()
    for sequence in sequences:
        turns = _turns(sequence)
        inside.update(token for turn in turns for token in turn[:-1] if token in marks)
        if turns and len(sequence.ids) < cut_length:
            last[turns[-1][-1]] += 1
    # A few rows that quote the end token do not outweigh all those that end with it.
    return {token for token in last - inside if token in marks}


def _turns(sequence: Tokens) -> list[list[int]]:
    runs = groupby(zip(sequence.loss_mask, sequence.ids, strict=True), key=itemgetter(0))
    return [[token for _, token in run] for has_loss, run in runs if has_loss]
