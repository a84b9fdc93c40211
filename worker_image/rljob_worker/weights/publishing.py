"""Spools the actor to a folder that a generator can start from with no other download."""

import shutil
from collections import deque
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from rljob_worker.weights.files import CODE_FILES, CONFIG, GENERATION_CONFIG, PROCESSOR_FILES, TOKENIZER_FILES
from rljob_worker.weights.inventory import Inventory
from rljob_worker.weights.shards import write_shards

_MODEL_FILES = (CONFIG, GENERATION_CONFIG, CODE_FILES, PROCESSOR_FILES, *TOKENIZER_FILES)


def spool(weights: Iterator[tuple[str, Tensor]], model: Path, folder: Path, dtype: torch.dtype) -> Inventory:
    copy_description(model, folder)
    return write_shards(weights, folder, dtype)


def copy_description(model: Path, folder: Path) -> None:
    for path in {path for pattern in _MODEL_FILES for path in model.glob(pattern) if path.is_file()}:
        shutil.copyfile(path, folder / path.name)


def take_part(weights: Iterator[tuple[str, Tensor]]) -> None:
    """What the ranks that write nothing do meanwhile: gathering each tensor is a collective."""
    deque(weights, maxlen=0)
