"""The rewards that need no device: math, code, python, http and judge. No torch here."""

import asyncio
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Protocol

from rljob_api.errors import UserError
from rljob_api.spec.rewards import RewardSpec
from rljob_worker.core.records import Row, Sample
from rljob_worker.rewards.code.scorer import CodeScorer
from rljob_worker.rewards.functions import Job
from rljob_worker.rewards.grade import Grade, Misuse
from rljob_worker.rewards.notices import ErrorNotices, in_full
from rljob_worker.rewards.pool import ProcessPool
from rljob_worker.rewards.total import error_key
from rljob_worker.runtime.outages import Misconfigured

log = logging.getLogger(__name__)

# A reward that has never worked is more likely broken than unlucky.
_MAX_FAILED_GROUPS_AT_START = 2


class _Scorer(Protocol):
    async def start(self) -> Any: ...

    async def score(self, row: Row, samples: Sequence[Sample]) -> list[Grade]: ...

    def close(self) -> None: ...


class _Rule:
    """One reward, and the record of its errors."""

    def __init__(self, spec: RewardSpec, field: str, job: Job, row: Row | None, warn: Callable[[str], None]) -> None:
        self.spec, self._warn = spec, warn
        self._title = f"{field} ({spec.key})"
        self.scorer: _Scorer
        if spec.type == "http":
            from rljob_worker.rewards.service import RewardService

            self.scorer = RewardService(spec)
        elif spec.type == "judge":
            from rljob_worker.rewards.judge import Judge

            self.scorer = Judge(spec)
        elif spec.type == "code":
            self.scorer = CodeScorer(spec, row, lambda text: warn(f"{self._title} {text}"))
        else:
            self.scorer = ProcessPool(spec, field, job, row, lambda text: warn(f"{self._title} {text}"))
        self._notices = ErrorNotices()
        self._failed_groups = 0
        self._has_worked = False

    @contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except (Misuse, Misconfigured) as error:
            raise UserError(f"{self._title}: {error}", "InvalidReward") from None

    async def score(self, row: Row, samples: Sequence[Sample]) -> list[Grade]:
        with self.explained():
            return await self.scorer.score(row, samples)

    def account(self, row: Row, samples: Sequence[Sample], grades: Sequence[Grade]) -> None:
        """Warns of errors, and raises when they persist."""
        errors = [(grade, sample.text) for grade, sample in zip(grades, samples, strict=True) if grade.error]
        self._has_worked |= len(errors) < len(grades)
        self._failed_groups = self._failed_groups + 1 if len(errors) == len(grades) else 0
        if not errors:
            return
        failed = f"{self._title} failed on {row.where or f'row {row.id}'}"
        limit = self.spec.max_failed_groups
        if not self._has_worked and "max_failed_groups" not in self.spec.model_fields_set:
            limit = _MAX_FAILED_GROUPS_AT_START
        if self._failed_groups >= limit:
            streak = f". It has failed on {self._failed_groups} prompts in a row." if limit > 1 else ""
            first, completion = errors[0]
            log.warning("%s:\n%s", failed, in_full(first, completion))
            message, may_pass = f"{failed}: {first.error}{streak}", first.may_pass or self.spec.type == "http"
            # A service may be back by the time that the job has restarted from its checkpoint.
            raise ConnectionError(message) if may_pass else UserError(message, "RewardFailed")
        effect = (
            "is not trained on, and counts"
            if self.spec.errors_are_ours and self.spec.weight
            else f"counts as {self.spec.error_score:g}, and"
        )
        for grade, completion in errors:
            if self._notices.is_news(grade.error or ""):
                self._warn(f"{failed}: {grade.error}. It {effect} in {error_key(self.spec)}.")
                log.warning("%s:\n%s", failed, in_full(grade, completion))


class RuleRewards:
    """`tokenizer_folder` is for samples that have text but no token ids.

    Each reward is checked against the first of `rows` that it is for.
    """

    def __init__(
        self,
        specs: Sequence[RewardSpec],
        tokenizer_folder: Path | str | None = None,
        total_steps: int = 1,
        rows: Sequence[Row] = (),
        warn: Callable[[str], None] = log.warning,
        has_environments: bool = False,
    ) -> None:
        job = Job(str(tokenizer_folder) if tokenizer_folder else None, total_steps, has_environments)
        self._rules = [
            _Rule(spec, f"spec.rewards[{index}]", job, next((row for row in rows if row.takes(spec.key)), None), warn)
            for index, spec in enumerate(specs)
            if spec.type != "model"
        ]

    async def score(self, row: Row, samples: Sequence[Sample]) -> list[dict[str, float | None]]:
        """Each sample's rewards by name. Names with a slash are for the log: KEY/error, and a reward's own numbers."""
        grades = await self.grades(row, samples)
        for rule in self._rules_of(row):
            rule.account(row, samples, [sample[rule.spec.key] for sample in grades])
        return [self.flatten(sample) for sample in grades]

    async def grades(self, row: Row, samples: Sequence[Sample]) -> list[dict[str, Grade]]:
        """The same with the errors' causes, which are left to the caller to report."""
        rules = self._rules_of(row)
        found = await asyncio.gather(*(rule.score(row, samples) for rule in rules))
        by_key = {rule.spec.key: grades for rule, grades in zip(rules, found, strict=True)}
        return [{key: grades[index] for key, grades in by_key.items()} for index in range(len(samples))]

    def flatten(self, grades: dict[str, Grade]) -> dict[str, float | None]:
        rewards: dict[str, float | None] = {}
        for rule in self._rules:
            if (grade := grades.get(rule.spec.key)) is None:
                continue
            rewards[rule.spec.key] = grade.score
            rewards |= {f"{rule.spec.key}/{name}": value for name, value in grade.details.items()}
            rewards[error_key(rule.spec)] = float(grade.error is not None)
        return rewards

    async def check(self) -> None:
        """Loads what users supplied. The verifier is ours, and waits for its first call."""
        for rule in self._rules:
            if rule.spec.type != "math":
                with rule.explained():
                    await rule.scorer.start()

    def close(self) -> None:
        for rule in self._rules:
            rule.scorer.close()

    def _rules_of(self, row: Row) -> list[_Rule]:
        return [rule for rule in self._rules if row.takes(rule.spec.key)]


def check_rewards(specs: Sequence[RewardSpec], *rows: Row, has_environments: bool = False) -> None:
    """Fails now on a function that cannot be imported or called with its rows, a missing token, or no sandbox."""
    with closing(RuleRewards(specs, rows=rows, has_environments=has_environments)) as rewards:
        asyncio.run(rewards.check())
