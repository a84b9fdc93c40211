"""`spec.checkpoint` and `spec.resumeFrom`."""

from pydantic import Field

from rljob_api.spec.base import Section


class CheckpointSpec(Section):
    every_steps: int | None = Field(None, ge=1, description="Take a checkpoint every so many steps.")
    every_seconds: int | None = Field(None, ge=1, description="Take a checkpoint every so many seconds.")
    keep: int = Field(2, ge=1, description="How many of the newest checkpoints are kept.")
    export_every_steps: int | None = Field(None, ge=1, description="Also keep a loadable model every so many steps.")


class ResumeFrom(Section):
    path: str = Field(min_length=1, max_length=2048, description="Another job's output folder or URI.")
    step: int | None = Field(None, ge=1, description="The checkpoint's step. Left out: the newest whole one.")
