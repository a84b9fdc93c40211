"""A stream of tensors to and from safetensors shards, in the layout that `from_pretrained` loads."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from rljob_api.memory import SHARD_BYTES as SHARD_BYTES
from rljob_worker.weights.inventory import BrokenWeights, Inventory, describe_file
from rljob_worker.weights.layout import shard_name, write_index

# Added to a router's scores in float32. Its differences are finer than 16 bits, and decide which experts are chosen.
_KEEPS_ITS_TYPE = "e_score_correction_bias"


def write_shards(
    weights: Iterable[tuple[str, Tensor]],
    folder: Path,
    dtype: torch.dtype | None = None,
    shard_bytes: int = SHARD_BYTES,
) -> Inventory:
    """`dtype` applies to floating-point tensors. The inventory also covers the files that the folder already has."""
    folder.mkdir(parents=True, exist_ok=True)
    weight_map: dict[str, str] = {}
    total_size = 0
    for number, shard in enumerate(_fill_shards(weights, dtype, shard_bytes), start=1):
        name = shard_name(number)
        save_file(shard, folder / name, metadata={"format": "pt"})
        weight_map.update(dict.fromkeys(shard, name))
        total_size += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()
    write_index(folder, weight_map, total_size)
    inventory = Inventory.of(folder)
    inventory.write(folder)
    return inventory


def read_shards(folder: Path) -> Iterator[tuple[str, Tensor]]:
    """Every shard is checked before the first tensor comes, so a broken folder is never loaded in part."""
    inventory = Inventory.read(folder)
    names = [name for name in inventory.files if name.endswith(".safetensors")]
    for name in names:
        if not (folder / name).is_file():
            raise BrokenWeights(f"{folder / name} is missing.")
        inventory.check(name, describe_file(folder / name))
    return _tensors([folder / name for name in names])


def mapped_tensors(folder: Path) -> Iterator[tuple[str, Tensor]]:
    """Of a folder that was checked as it was made."""
    return _tensors(sorted(folder.glob("*.safetensors")))


def served_type(name: str, tensor: Tensor, dtype: torch.dtype | None) -> torch.dtype:
    return dtype if dtype and tensor.is_floating_point() and not name.endswith(_KEEPS_ITS_TYPE) else tensor.dtype


def as_integers(tensor: Tensor, dtype: torch.dtype) -> np.ndarray:
    """Its bits after the cast, flat and in host memory. They may be the tensor's own."""
    return tensor.detach().to(dtype).contiguous().view(-1).view(torch.uint8).cpu().numpy().view(f"<u{dtype.itemsize}")


def _tensors(paths: list[Path]) -> Iterator[tuple[str, Tensor]]:
    for path in paths:
        with safe_open(path, framework="pt") as shard:
            for name in shard.offset_keys():
                yield name, shard.get_tensor(name)


def _fill_shards(
    weights: Iterable[tuple[str, Tensor]], dtype: torch.dtype | None, shard_bytes: int
) -> Iterator[dict[str, Tensor]]:
    """Copies in host memory."""
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in weights:
        # A copy, since an engine may reuse the memory as soon as it is asked for the next tensor.
        wanted = served_type(name, tensor, dtype)
        own = tensor.detach().to("cpu", wanted, copy=True, memory_format=torch.contiguous_format)
        if shard and size + own.nbytes > shard_bytes:
            yield shard
            shard, size = {}, 0
        shard[name] = own
        size += own.nbytes
    if shard:
        yield shard
