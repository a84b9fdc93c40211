"""Writes a model folder that `from_pretrained` loads."""

import copy
import shutil
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any

from torch import Tensor

from rljob_worker.weights.shards import write_shards

CONFIG = "config.json"


def write_model(
    target: Path, weights: Iterable[tuple[str, Tensor]], model_config: Any, tokenizer: Any, original: Path
) -> None:
    """`original` is the folder that the model started from. Its generation settings and its code come along."""
    config, stream = copy.deepcopy(model_config), iter(weights)
    first = next(stream)
    # The config may still name the original's type, and loading in that would round the training away.
    config.dtype = first[1].dtype
    code = list(original.glob("*.py")) if getattr(config, "auto_map", None) else []
    for file in [*original.glob("generation_config.json"), *code]:
        shutil.copyfile(file, target / file.name)
    tokenizer.save_pretrained(target)
    config.save_pretrained(target)
    write_shards(chain([first], stream), target)
