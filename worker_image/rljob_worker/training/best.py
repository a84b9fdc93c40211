"""Which evaluated step is the best so far, and when to give up on a better one."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from rljob_api.errors import ManifestError, suggest
from rljob_api.protocol import Message
from rljob_worker.training.context import Context

# An edit of the settings on the left puts the metrics on the right on another scale.
_RESCALING = {".weight": r".*/(reward|pass@\d+)", ".beta": r".*/(loss|margin)"}


class _Standing(Message):
    metric: str | None
    higher: bool
    step: int | None = None
    value: float | None = None
    untrained_value: float | None = None
    evaluations_since: int = 0


class Best:
    """Only a trained step can be the best. Every method is a collective."""

    def __init__(self, context: Context) -> None:
        self._context, self._spec = context, context.spec.checkpoint
        self._standing = _Standing(metric=self._spec.keep_best, higher=self._spec.higher_is_better)

    @property
    def step(self) -> int | None:
        return self._standing.step

    def note(self, step: int, metrics: Mapping[str, float | None]) -> None:
        """Of an evaluation that is of the present weights."""
        if not (metric := self._spec.keep_best):
            return
        metrics, standing = self._context.ranks.broadcast(metrics), self._standing
        # A rehearsal's random model may earn no score at all.
        if metric not in metrics and standing.step is None and not self._context.spec.rehearsal:
            names = [name for name in metrics if name.startswith("eval/")]
            raise ManifestError(f"spec.checkpoint.keepBest: the evaluation gives no {metric}. {suggest(metric, names)}")
        value = metrics.get(metric)
        if not step:
            news: dict[str, Any] = {"untrained_value": value}
        elif self._beats(value, standing.value):
            news = {"step": step, "value": value, "evaluations_since": 0}
        else:
            news = {"evaluations_since": standing.evaluations_since + 1}
        self._standing = standing.model_copy(update=news)
        self._end_if_out_of_patience(step)

    def state(self) -> dict[str, Any]:
        return self._standing.model_dump()

    def resume(self, step: int, state: dict[str, Any] | None, edited: Collection[str], kept: Collection[int]) -> None:
        """`kept` are the steps of the job's own checkpoints."""
        earlier, now = _Standing.model_validate(state) if state else None, self._standing
        if not (earlier and now.metric) or (earlier.metric, earlier.higher) != (now.metric, now.higher):
            return
        rescaled = (metrics for end, metrics in _RESCALING.items() if any(field.endswith(end) for field in edited))
        if any(re.fullmatch(metrics, now.metric) for metrics in rescaled):
            why = "the edit has changed what that measures"
        elif earlier.step is not None and earlier.step not in kept:
            why = f"this job has no checkpoint of step {earlier.step}, the best until now"
        else:
            self._standing = earlier
            self._end_if_out_of_patience(step)
            return
        self._context.reporter.warn(f"The search for the best {now.metric} starts again at step {step}: {why}.")

    def describe(self) -> str:
        """Once the result is of the best step."""
        standing = self._standing
        if standing.untrained_value is not None and not self._beats(standing.value, standing.untrained_value):
            self._context.reporter.warn(
                f"No step has beaten the untrained model's {standing.metric} of {standing.untrained_value:.4g}."
            )
        told = f"The model is of step {standing.step}, whose {standing.metric} of {standing.value:.4g} was the best."
        if self._out_of_patience:
            told += f" The last {standing.evaluations_since} evaluations were no better (checkpoint.patience)."
        return told

    @property
    def _out_of_patience(self) -> bool:
        return self._spec.patience is not None and self._standing.evaluations_since >= self._spec.patience

    def _end_if_out_of_patience(self, step: int) -> None:
        if self._out_of_patience:
            self._context.end_at(step)

    def _beats(self, value: float | None, other: float | None) -> bool:
        return value is not None and (other is None or (value > other if self._standing.higher else value < other))
