"""TensorBoard, Weights & Biases and MLflow. metrics.jsonl is the record, so a tracker that breaks later only warns."""

import importlib
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from rljob_api.errors import UserError
from rljob_api.protocol import Assignment
from rljob_api.spec.monitoring import MlflowSpec
from rljob_worker.core.records import derive_seed
from rljob_worker.output.origin import public_spec
from rljob_worker.runtime.reporting import Preempted
from rljob_worker.training.context import Context
from rljob_worker.training.mlflow import MlflowRun

_Log = Callable[[int, dict[str, float]], None]


class Trackers:
    def __init__(self, context: Context, assignment: Assignment) -> None:
        self._context, self._assignment = context, assignment
        self._stack = ExitStack()
        self._logs: dict[str, _Log] = {}
        if context.ranks.is_first and context.spec.logging.tensorboard:
            self._logs["TensorBoard"] = self._open_tensorboard()
        if context.ranks.is_first and context.spec.logging.wandb:
            self._logs["Weights & Biases"] = self._open_wandb(**context.spec.logging.wandb.model_dump())
        if context.ranks.is_first and context.spec.logging.mlflow:
            self._logs["MLflow"] = self._open_mlflow(context.spec.logging.mlflow)

    def log(self, step: int, metrics: dict[str, float]) -> None:
        for name, log in list(self._logs.items()):
            try:
                log(step, metrics)
            except Exception as error:
                del self._logs[name]
                self._context.reporter.warn(f"{name} gets no metrics from step {step} on: {error}")

    def close(self) -> None:
        try:
            self._stack.close()
        except Exception as error:
            self._context.reporter.warn(f"A tracker may lack the last metrics: {error}")

    def _open_tensorboard(self) -> _Log:
        module = _import("torch.utils.tensorboard", "tensorboard")
        writers: list[Any] = []

        def log(step: int, metrics: dict[str, float]) -> None:
            if not writers:
                # purge_step hides what an earlier attempt logged from this step on.
                folder = f"{self._assignment.output}/tensorboard"
                writers.append(self._stack.enter_context(module.SummaryWriter(folder, purge_step=step)))
            for name, value in metrics.items():
                writers[0].add_scalar(name, value, step)
            writers[0].flush()

        return log

    def _open_mlflow(self, spec: MlflowSpec) -> _Log:
        run = MlflowRun(spec, self._assignment, public_spec(self._context.spec), self._context.reporter.warn)

        def end() -> None:
            error = sys.exception()
            run.end("FINISHED" if error is None else "KILLED" if isinstance(error, Preempted) else "FAILED")

        self._stack.callback(end)
        return run.log

    def _open_wandb(self, project: str, entity: str | None) -> _Log:
        wandb, assignment = _import("wandb", "wandb"), self._assignment
        try:
            run = wandb.init(
                project=project,
                entity=entity,
                name=assignment.job_name,
                id=f"{derive_seed(assignment.job_uid):016x}",
                resume="allow",
                allow_val_change=True,  # settings may have been edited
                dir=os.environ.get("WANDB_DIR", assignment.scratch),
                config=self._context.spec.model_dump(mode="json", include=_TRAINING_FIELDS, exclude_none=True),
            )
        except wandb.Error as error:
            raise UserError(
                f"spec.logging.wandb: {error} Give WANDB_API_KEY through envFrom, or set WANDB_MODE=offline."
            ) from error
        self._stack.callback(run.finish)
        # W&B drops a step that it has seen, as it has after a resume, so ours is an ordinary metric.
        run.define_metric("*", step_metric="step")
        return lambda step, metrics: run.log({"step": step, **metrics})


# The rest of the spec may hold secrets, in env and in URLs.
_TRAINING_FIELDS = {"algorithm", "allocation", "models", "sampling", "steps", "epochs", "batch_size", "seed"}


def _import(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(f"spec.logging.{extra}: {extra} is not installed. Install `rljob[{extra}]`.") from error
