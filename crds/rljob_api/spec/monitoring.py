"""What goes on around the training loop: evaluation, replay, hooks and logging."""

from typing import Annotated

from pydantic import Field

from rljob_api.spec.base import ImportPath, Section


class EvaluationSpec(Section):
    every_steps: int | None = Field(
        None, ge=1, description="Evaluate every so many steps, as well as before the first and after the last."
    )
    samples_per_prompt: int | None = Field(
        None, ge=1, le=4096, description="Completions for each evaluation row. Left out: 1."
    )
    temperature: float | None = Field(None, ge=0, description="Left out: sampling.temperature.")
    pass_threshold: float = Field(1.0, description="For pass@k, a completion passes with at least this reward.")
    pass_reward: str | None = Field(
        None, max_length=63, description="The reward that pass@k goes by, unweighted. Left out: the weighted sum."
    )
    post_process: ImportPath | None = Field(None, description="A function from the samples to further metrics.")


class ReplaySpec(Section):
    keep_steps: int = Field(ge=1, description="How many of the last steps' rollouts are kept.")
    from_step: int = Field(1, ge=1, description="The first step whose rollouts are kept.")
    select: ImportPath | None = Field(None, description="A function that chooses what is trained on.")


class HooksSpec(Section):
    before_step: ImportPath | None = Field(None, description="A function called before each step.")
    after_step: ImportPath | None = Field(None, description="A function called after each step, with its metrics.")


class WandbSpec(Section):
    project: str = Field(min_length=1, max_length=128, description="The Weights & Biases project.")
    entity: str | None = Field(None, max_length=128, description="The team or user that owns it.")


class MlflowSpec(Section):
    experiment: str = Field(min_length=1, max_length=256, description="The experiment, which is created if need be.")
    url: str | None = Field(
        None, max_length=2048, pattern=r"^https?://", description="The tracking server. Left out: MLFLOW_TRACKING_URI."
    )


class LoggingSpec(Section):
    samples_per_step: int = Field(16, ge=0, le=4096, description="How many of a step's samples go to samples.jsonl.")
    tensorboard: bool = Field(False, description="Also write metrics for TensorBoard.")
    wandb: WandbSpec | None = Field(None, description="Also send metrics to Weights & Biases.")
    mlflow: MlflowSpec | None = Field(None, description="Also send metrics to an MLflow tracking server.")
    profile_steps: list[Annotated[int, Field(ge=1)]] = Field(
        [], max_length=16, description="Steps to record a profiler trace of."
    )
