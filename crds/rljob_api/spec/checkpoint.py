"""`spec.checkpoint` and `spec.resumeFrom`."""

import re
from typing import Literal, Self

from pydantic import Field, model_validator

from rljob_api.spec.base import FieldError, Section

DEFAULT_INTERVAL_SECONDS = 900
_HIGHER_IS_BETTER = re.compile(r"/reward(/[^/]+)?$|/(pass@\d+|accuracy)$")
_LOWER_IS_BETTER = re.compile(r"[/_](loss|kl|error)$")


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
    keep_best: str | None = Field(
        None,
        max_length=256,
        description="An evaluation metric, such as eval/reward. The checkpoint of its best step is kept too, and "
        "model/ is of that step.",
    )
    better: Literal["higher", "lower"] | None = Field(
        None,
        description="Which way keepBest improves. Left out: higher for rewards, pass@k and accuracy, and lower for "
        "losses, KL and errors.",
    )
    patience: int | None = Field(
        None, ge=1, description="End the job after so many evaluations in a row that do not improve keepBest."
    )

    @property
    def higher_is_better(self) -> bool:
        return self.better == "higher" if self.better else bool(_HIGHER_IS_BETTER.search(self.keep_best or ""))

    @property
    def interval_seconds(self) -> int | None:
        return self.every_seconds or (None if self.every_steps else DEFAULT_INTERVAL_SECONDS)

    @model_validator(mode="after")
    def _check_best(self) -> Self:
        if (metric := self.keep_best) is None:
            for field in ("better", "patience"):
                if getattr(self, field):
                    raise FieldError(field, "it needs a metric. Set keepBest, as to eval/reward, or remove it.")
        elif not metric.startswith("eval/"):
            raise FieldError("keepBest", "must be a metric of the evaluation, such as eval/reward or eval/loss.")
        elif not (self.better or _HIGHER_IS_BETTER.search(metric) or _LOWER_IS_BETTER.search(metric)):
            raise FieldError("better", f"is required for {metric}. Set it to higher or lower.")
        return self


class ResumeFrom(Section):
    path: str = Field(min_length=1, max_length=2048, description="Another job's output folder or URI.")
    step: int | None = Field(None, ge=1, description="The checkpoint's step. Left out: the newest whole one.")
