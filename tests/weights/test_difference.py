"""Differences give back every bit, and never pass for right on other weights."""

import pytest
import torch
from safetensors.torch import load_file

from rljob_worker.runtime.ranks import Ranks
from rljob_worker.weights import collector, layout, pieces
from rljob_worker.weights.collector import Collector
from rljob_worker.weights.difference import DIFFERENCE_FILE, apply_difference
from rljob_worker.weights.inventory import BrokenWeights
from rljob_worker.weights.pieces import Piece
from tests.support.same_bytes import assert_same_bytes


class Rig:
    def __init__(self, folder, tensors, dtype, cut=lambda name, tensor: [Piece.of(name, tensor)]):
        self.folder = folder
        self._collector = Collector(lambda: (cut(*each) for each in tensors.items()), dtype, Ranks())
        self._collector.write_whole(folder)

    def write(self):
        self.changed = self._collector.write_difference(self.folder)
        return (self.folder / DIFFERENCE_FILE).stat().st_size

    def apply(self):
        apply_difference(self.folder, self.folder, threads=2)
        return {key: each for path in self.folder.glob("*.safetensors") for key, each in load_file(path).items()}


def by_columns(name, tensor):
    if tensor.dim() < 2:
        return [Piece.of(name, tensor)]
    zeros = (0,) * (tensor.dim() - 1)
    return [Piece(name, tuple(tensor.shape), (*zeros, at), tensor[..., at:end]) for at, end in ((0, 3), (3, None))]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_any_bits_come_back_however_many_change_and_however_they_are_cut(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(pieces, "_MOST_NUMBERS", 500)
    monkeypatch.setattr(layout, "SHARD_BYTES", 9000)
    monkeypatch.setattr(collector, "ROUND_BYTES", 3000)
    chance = torch.Generator().manual_seed(0)

    def noise(shape, dtype):
        """With NaNs and infinities."""
        bits = torch.randint(256, (*shape, dtype.itemsize), generator=chance, dtype=torch.uint8)
        return bits.view(dtype).view(shape)

    tensors = {f"w{n}": noise(shape, dtype) for n, shape in enumerate([(), (7,), (65, 33), (3, 40, 31), (2, 1201)])}
    tensors |= {"count": noise((5,), torch.int64), "gate.e_score_correction_bias": noise((3,), torch.float32)}
    tensors["zeros"] = torch.zeros(9, dtype=dtype)
    rig = Rig(tmp_path, tensors, dtype, by_columns)
    for share in (0, 0.001, 0.02, 0.5, 1, 0):
        for name, tensor in tensors.items():
            changes = torch.rand(tensor.shape, generator=chance) < share
            tensors[name] = -tensor if name == "zeros" else noise(tensor.shape, tensor.dtype).where(changes, tensor)
        rig.write()
        assert_same_bytes(rig.apply(), tensors)


def test_only_what_changes_after_the_cast_is_sent_at_under_two_bytes_each(tmp_path):
    chance = torch.Generator().manual_seed(0)
    weight = torch.randn(500, 1000, generator=chance) * 0.02
    rig, before = Rig(tmp_path, {"weight": weight}, torch.bfloat16), weight.bfloat16()
    weight += 1e-6 * torch.randn(weight.shape, generator=chance)
    size, changed = rig.write(), int((weight.bfloat16() != before).sum())
    assert rig.changed == changed / weight.numel()
    assert 0.01 < rig.changed < 0.06
    assert size < 2 * changed
    assert_same_bytes(rig.apply(), {"weight": weight.bfloat16()})


def test_a_difference_that_was_skipped_is_noticed_even_where_the_next_changes_nothing(tmp_path):
    tensors = {"first": torch.ones(4), "second": torch.ones(4)}
    rig = Rig(tmp_path, tensors, torch.bfloat16)
    for tensor in tensors.values():
        tensor[0] = 2
        rig.write()
    with pytest.raises(BrokenWeights, match="first does not match"):
        rig.apply()


def test_pieces_that_leave_a_hole_are_refused(tmp_path):
    with pytest.raises(RuntimeError, match="do not add up"):
        Rig(tmp_path, {"weight": torch.ones(4, 8)}, torch.bfloat16, lambda *each: by_columns(*each)[:1])
