"""Passes micro-batches through the stages with torch's schedules."""

import torch
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from rljob_worker.engines.grid import Grid
from rljob_worker.engines.stage import InTurn, Stage
from rljob_worker.engines.work import Work


def run_pipeline(stage: Stage, work: Work, grid: Grid, loss_scale: float) -> None:
    """A schedule is tied to one shape and one number of micro-batches, so each call makes its own."""
    device = grid.ranks.device
    boundary = stage.boundary(work).requires_grad_(work.trains)
    one_each = torch.zeros(len(work), device=device)  # what the schedule cuts up in place of real inputs and targets
    piped = PipelineStage(
        InTurn(stage, grid).start(work, loss_scale),  # given FSDP itself, it would keep whole gradients
        grid.index("pipeline"),
        grid.layout.pipeline,
        device,
        input_args=one_each[:1] if grid.is_first_stage else boundary,
        output_args=torch.empty((), device="meta", requires_grad=work.trains) if grid.is_last_stage else boundary,
        group=grid.group("pipeline"),
    )
    if work.trains:
        schedule = Schedule1F1B(piped, len(work), loss_fn=lambda loss, _: loss, scale_grads=False)
    else:
        schedule = ScheduleGPipe(piped, len(work), scale_grads=False)  # type: ignore[assignment]
    schedule.step(*([one_each] if grid.is_first_stage else []), target=one_each, return_outputs=False)
