"""The float32 weights and AdamW's moments, wherever each ZeRO stage keeps them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from deepspeed import utils
from torch import Tensor

from rljob_api.spec.models import OptimizerSpec
from rljob_worker.engines.adam_state import create_moments
from rljob_worker.engines.parallel import Kind


class GuardedAdamW(torch.optim.AdamW):
    """Without ZeRO, DeepSpeed neither reports the norm nor skips a float32 gradient that is not finite."""

    guard: Callable[[], bool] | None = None

    def __init__(self, parameters: Sequence[Tensor], spec: OptimizerSpec) -> None:
        groups = [
            {"params": [p for p in parameters if _is_matrix(p)], "weight_decay": spec.weight_decay},
            {"params": [p for p in parameters if not _is_matrix(p)], "weight_decay": 0.0},
        ]
        super().__init__(groups, spec.learning_rate, (spec.beta1, spec.beta2), spec.epsilon, fused=True)

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        if self.guard is None or self.guard():
            super().step()


def _is_matrix(parameter: Tensor) -> bool:
    return len(getattr(parameter, "ds_shape", parameter.shape)) > 1


class WholeMasters:
    """Stage 0: every data-parallel rank has all of them."""

    def __init__(self, engine: Any, adamw: GuardedAdamW) -> None:
        self._adamw = adamw
        masters = [master for group in adamw.param_groups for master in group["params"]]
        in_low_precision = [p for group in getattr(engine.optimizer, "fp16_groups", ()) for p in group]
        self.of = dict(zip(in_low_precision or masters, masters, strict=True))
        create_moments(adamw, masters)

    def read(self, parameter: Tensor, kind: Kind) -> Tensor:
        master = self.of[parameter]
        return master.detach() if kind == "weight" else self._adamw.state[master][kind]

    def write(self, parameter: Tensor, kind: Kind, value: Tensor) -> None:
        self.read(parameter, kind).copy_(value)


class PartitionedMasters:
    """Stages 1 to 3: each data-parallel rank has a run of one flat tensor."""

    def __init__(self, engine: Any, adamw: GuardedAdamW) -> None:
        self._zero = engine.optimizer
        if engine.zero_optimization_partition_weights():
            create_moments(adamw, self._zero.fp32_partitioned_groups_flat)
        else:
            create_moments(adamw, self._zero.single_partition_of_fp32_groups)
            self._zero._lazy_init_hp_params_optimizer_state()

    def read(self, parameter: Tensor, kind: Kind) -> Tensor:
        if kind == "weight":
            return utils.safe_get_full_fp32_param(parameter)
        return utils.safe_get_full_optimizer_state(parameter, kind)

    def write(self, parameter: Tensor, kind: Kind, value: Tensor) -> None:
        value = value.flatten()
        if hasattr(parameter, "ds_tensor"):
            # Stage 3 pads the last rank's part, and then reads past the end of a tensor without that padding.
            part = self._zero._get_fp32_opt_state_partition(parameter, False, None if kind == "weight" else kind)[0]
            start = len(part) * torch.distributed.get_rank(self._zero.dp_process_group)
            own = value[start : start + len(part)]
            part.detach().zero_()[: len(own)].copy_(own)
        elif kind == "weight":
            utils.safe_set_full_fp32_param(parameter, value)
        else:
            utils.safe_set_full_optimizer_state(parameter, value, kind)

    def set_loss_scale(self, scale: float) -> None:
        self._zero.loss_scaler.cur_scale = scale

    def last_norm(self) -> float:
        return math.inf if self._zero.overflow else float(self._zero._global_grad_norm)
