"""Hands a stage to DeepSpeed: its configuration, its tensor-parallel layers and its pipeline module."""

import os
from functools import cache
from typing import Any

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.module_inject.layers import AutoTPMeta, LinearAllreduce, LinearLayer
from deepspeed.runtime.pipe.module import PipelineModule
from deepspeed.runtime.pipe.topology import PipelineParallelGrid, PipeModelDataParallelTopology
from torch import Tensor, nn

from rljob_api.allocation import Layout
from rljob_api.backends import zero_stage
from rljob_api.errors import UserError
from rljob_api.plan import Replica
from rljob_worker.engines.grid import Grid
from rljob_worker.engines.stage import InTurn
from rljob_worker.engines.tensor_plan import Split


def join(grid: Grid) -> Any:
    """Lets DeepSpeed use the process group that exists already, and returns its groups for the layout."""
    ranks, layout = grid.ranks, grid.layout
    if get_accelerator().device_name() != ranks.device.type:
        raise UserError(f"DeepSpeed chose other devices than the job's. Set DS_ACCELERATOR={ranks.device.type} in env.")
    os.environ.update(RANK=str(ranks.rank), WORLD_SIZE=str(ranks.size), LOCAL_RANK=str(ranks.local_rank))
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or a CPU run would start by compiling it
    deepspeed.init_distributed(
        "nccl" if ranks.device.type == "cuda" else "gloo", auto_mpi_discovery=False, verbose=False
    )
    return _groups_of(layout)


@cache
def _groups_of(layout: Layout) -> Any:
    topology = PipeModelDataParallelTopology(num_pp=layout.pipeline, num_mp=layout.tensor, num_dp=layout.data)
    return PipelineParallelGrid(topology)


def configuration(replica: Replica, grid: Grid, dtype: torch.dtype) -> dict[str, Any]:
    options, piped = replica.model.backend_options, grid.layout.pipeline > 1
    stage = zero_stage("deepspeed", grid.layout, options)
    if piped and dtype == torch.bfloat16:
        stage = 1  # at stage 0 DeepSpeed would partition the optimizer all the same, with no check for overflow
    zero = options.get("zero_optimization", {}) | {"stage": stage}
    if not replica.trained:
        # The lower stages partition only what training needs.
        zero = {name: value for name, value in zero.items() if name != "offload_optimizer"} if stage == 3 else {}
    return {
        "steps_per_print": None,
        "zero_force_ds_cpu_optimizer": False,
        "zero_allow_untested_optimizer": True,
        **options,
        "zero_optimization": zero,
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "managed_gradient_accumulation": piped,
        "gradient_clipping": replica.model.optimizer.max_grad_norm if stage else 0.0,
        "bf16": {"enabled": dtype == torch.bfloat16},
        "fp16": {"enabled": dtype == torch.float16, "loss_scale": 1},  # the engine keeps the scale
        "data_types": {"grad_accum_dtype": "fp32"} if zero.get("stage", 0) > 1 else {},
        "pipeline": {"pipe_partitioned": False, "grad_partitioned": False, "activation_checkpoint_interval": 0},
    }


def split_tensors(model: Any, plan: dict[str, Split], grid: Grid) -> dict[str, int]:
    """Swaps in AutoTP's layers. Returns the dimension along which each of their weights is split."""
    dimensions: dict[str, int] = {}
    for name, module in list(model.named_modules()):
        if plan.get(name) in ("columns", "rows"):
            by_columns = plan[name] == "columns"
            layer = LinearLayer if by_columns else LinearAllreduce
            model.set_submodule(name, layer(module, grid.group("tensor"), tp_meta=AutoTPMeta(training=True)))
            dimensions |= {f"{name}.weight": 0, f"{name}.bias": 0} if by_columns else {f"{name}.weight": 1}
    return dimensions


class Pipeline(PipelineModule):
    """Each rank has cut out its own stage already, so DeepSpeed is shown one layer a stage."""

    _grid: Any
    world_group: Any

    def __init__(self, stage: InTurn, mpu: Any, grid: Grid, tied: list[Tensor]) -> None:
        layers = [stage if at == grid.index("pipeline") else nn.Identity() for at in range(grid.layout.pipeline)]
        super().__init__(layers, topology=mpu.topology(), partition_method="uniform")
        # It has made a set of groups of its own, each with threads and buffers. The layout's set does as well.
        own = vars(self._grid).values()
        for group in {self.world_group, *(g for g in own if isinstance(g, torch.distributed.ProcessGroup))}:
            torch.distributed.destroy_process_group(group)
        self._grid, self.world_group = mpu, None
        ends = grid.end_stages()
        self._tied = [(weight, ends) for weight in tied]
        for weight in tied:
            weight.ds_pipe_replicated = grid.is_last_stage  # type: ignore[attr-defined]

    def get_tied_weights_and_groups(self) -> list[tuple[Tensor, Any]]:
        return self._tied
