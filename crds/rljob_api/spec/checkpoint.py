"""`spec.checkpoint` and `spec.resumeFrom`."""

from pydantic import Field

from rljob_api.spec.base import Section

DEFAULT_INTERVAL_SECONDS = 900


class CheckpointSpec(Section):
    every_steps: int | None = Field(None, ge=1, description="Take a checkpoint every so many steps.")
    every_seconds: int | None = Field(
        None,
        ge=1,
        description="Take a checkpoint after the first step that ends this long after the last one. "
        f"With neither this nor everySteps: {DEFAULT_INTERVAL_SECONDS}.",
    )
    keep: int = Field(2, ge=1, description="How many of the newest checkpoints are kept.")
    export_every_steps: int | None = Field(
        None, ge=1, description="Also keep a loadable model under exports/ every so many steps."
    )

    @property
    def interval_seconds(self) -> int | None:
        return self.every_seconds or (None if self.every_steps else DEFAULT_INTERVAL_SECONDS)


class ResumeFrom(Section):
    path: str = Field(min_length=1, max_length=2048, description="Another job's output folder or URI.")
    step: int | None = Field(None, ge=1, description="The checkpoint's step. Left out: the newest whole one.")
