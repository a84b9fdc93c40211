"""Spools the actor to a folder that a generator can start from with no other download."""

import shutil
from collections import deque
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from rljob_worker.weights.manifest import Manifest
from rljob_worker.weights.shards import write_shards

# A model's files apart from its weights. The folder may be a user's own, with other things in it.
_MODEL_FILES = (
    *("config.json", "generation_config.json", "*.py"),
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "chat_template.*"),
    *("vocab.*", "merges.txt", "*.model", "*.tiktoken"),
)


def spool(weights: Iterator[tuple[str, Tensor]], model: Path, folder: Path, dtype: torch.dtype) -> Manifest:
    for path in {path for pattern in _MODEL_FILES for path in model.glob(pattern) if path.is_file()}:
        shutil.copyfile(path, folder / path.name)
    return write_shards(weights, folder, dtype)


def take_part(weights: Iterator[tuple[str, Tensor]]) -> None:
    """What the ranks that write nothing do meanwhile: gathering each tensor is a collective."""
    deque(weights, maxlen=0)
