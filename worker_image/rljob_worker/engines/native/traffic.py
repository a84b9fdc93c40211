"""Lets a rank that ran out of memory keep its appointments with the others.

FSDP's collectives come in the same order and sizes whatever the micro-batches hold. So such a rank runs the call again
on fillers, leaves out the collectives that it has already joined, and joins the rest.
"""

from typing import Any

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather, DefaultReduceScatter


class Traffic:
    def __init__(self, stage: nn.Module) -> None:
        self._joined = self._to_leave_out = 0
        for module in stage.modules():
            if isinstance(module, FSDPModule):
                module.set_custom_all_gather(self._counted(DefaultAllGather)())
                module.set_custom_reduce_scatter(self._counted(DefaultReduceScatter)())

    def begin_call(self) -> None:
        self._joined = self._to_leave_out = 0

    def repeat_call(self) -> None:
        self._to_leave_out = self._joined

    def _counted(self, collective: Any) -> Any:
        def call(own: Any, output_tensor: Tensor, *arguments: Any, **options: Any) -> Any:
            if self._to_leave_out:
                self._to_leave_out -= 1
                output_tensor.zero_()
                return None
            pending = collective.__call__(own, output_tensor, *arguments, **options)
            self._joined += 1
            return pending

        return type(f"Counted{collective.__name__}", (collective,), {"__call__": call})
