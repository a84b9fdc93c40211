"""Gives a library's AdamW the state that it would make at its first update, so that a checkpoint can fill it."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


def create_moments(optimizer: Any, masters: Iterable[Tensor]) -> None:
    for master in masters:
        on_device = optimizer.defaults.get("fused")
        optimizer.state[master] = {
            "step": torch.zeros((), device=master.device if on_device else "cpu"),
            "exp_avg": torch.zeros_like(master),
            "exp_avg_sq": torch.zeros_like(master),
        }


def set_updates(optimizer: Any, updates: int) -> None:
    for state in optimizer.state.values():
        state["step"].fill_(updates)
    for group in optimizer.param_groups:
        group["step"] = updates  # where Apex and Transformer Engine keep it


def set_learning_rate(optimizer: Any, learning_rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = learning_rate
