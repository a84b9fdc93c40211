"""Passes micro-batches through the stages with torch's schedules."""

import torch
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from rljob_worker.engines.grid import Grid
from rljob_worker.engines.stage import Stage
from rljob_worker.engines.work import Work


def run_pipeline(stage: Stage, work: Work, grid: Grid, loss_scale: float) -> None:
    """A schedule is tied to one shape and one number of micro-batches, so each call makes its own."""
    device = grid.ranks.device
    boundary = stage.boundary(work).requires_grad_(work.trains)
    one_each = torch.zeros(len(work), device=device)  # what the schedule cuts up in place of real inputs and targets
    piped = PipelineStage(
        _InTurn(stage, work, grid.is_first_stage),
        grid.index("pipeline"),
        grid.layout.pipeline,
        device,
        input_args=one_each[:1] if grid.is_first_stage else boundary,
        output_args=torch.empty((), device="meta", requires_grad=work.trains) if grid.is_last_stage else boundary,
        group=grid.group("pipeline"),
    )
    if work.trains:
        schedule = Schedule1F1B(piped, len(work), loss_fn=lambda loss, _: loss * loss_scale, scale_grads=False)
    else:
        schedule = ScheduleGPipe(piped, len(work), scale_grads=False)  # type: ignore[assignment]
    schedule.step(*([one_each] if grid.is_first_stage else []), target=one_each, return_outputs=False)


class _InTurn(nn.Module):
    """Also hides FSDP from the schedule, which would keep whole gradients until the last micro-batch."""

    def __init__(self, stage: Stage, work: Work, is_first: bool) -> None:
        super().__init__()
        self.stage, self._work, self._is_first = stage, work, is_first
        self._indices = iter(range(len(work)))

    def forward(self, received: Tensor) -> Tensor:
        return self.stage(self._work, next(self._indices), None if self._is_first else received)
