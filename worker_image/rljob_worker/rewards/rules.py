"""The rewards that need no device: math, python and http. No torch here."""

import asyncio
import logging
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Protocol

from rljob_api.errors import UserError
from rljob_api.spec.rewards import RewardSpec
from rljob_worker.records import Row, Sample
from rljob_worker.rewards.functions import Job
from rljob_worker.rewards.outcome import Misuse, Outcome
from rljob_worker.rewards.pool import ProcessPool
from rljob_worker.rewards.total import error_key

log = logging.getLogger(__name__)

# A reward that has never worked is more likely broken than unlucky.
_MAX_FAILED_GROUPS_AT_START = 2


class _Scorer(Protocol):
    async def start(self) -> Any: ...

    async def score(self, row: Row, samples: Sequence[Sample]) -> list[Outcome]: ...

    def close(self) -> None: ...


class _Rule:
    """One reward, and the record of its errors."""

    def __init__(self, spec: RewardSpec, field: str, job: Job, row: Row | None) -> None:
        self.spec, self._field = spec, field
        self.scorer: _Scorer
        if spec.type == "http":
            from rljob_worker.rewards.service import RewardService

            self.scorer = RewardService(spec)
        else:
            self.scorer = ProcessPool(spec, field, job, row)
        self._errors = self._failed_groups = 0
        self._has_worked = False

    @contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except Misuse as error:
            raise UserError(f"{self._field} ({self.spec.key}): {error}", "InvalidReward") from None

    async def score(self, row: Row, samples: Sequence[Sample]) -> list[Outcome]:
        with self.explained():
            return await self.scorer.score(row, samples)

    def account(self, row: Row, outcomes: Sequence[Outcome]) -> None:
        """Logs errors, and raises when they persist."""
        errors = [outcome.error for outcome in outcomes if outcome.error]
        self._has_worked |= len(errors) < len(outcomes)
        self._failed_groups = self._failed_groups + 1 if len(errors) == len(outcomes) else 0
        if not errors:
            return
        problem = f"{self._field} ({self.spec.key}) failed on {row.where or f'row {row.id}'}: {errors[0]}"
        limit = self.spec.max_failed_groups
        if not self._has_worked and "max_failed_groups" not in self.spec.model_fields_set:
            limit = _MAX_FAILED_GROUPS_AT_START
        if self._failed_groups >= limit:
            message = problem + (f". It has failed on {self._failed_groups} prompts in a row." if limit > 1 else "")
            # A service may be back by the time that the job has restarted from its checkpoint.
            raise ConnectionError(message) if self.spec.type == "http" else UserError(message, "RewardFailed")
        self._errors += 1
        if self._errors <= 10 or self._errors % 100 == 0:
            log.warning("%s. It counts as %g, and in %s.", problem, self.spec.error_score, error_key(self.spec))


class RuleRewards:
    """`tokenizer_folder` is for samples that have text but no token ids. `row` is checked against the functions."""

    def __init__(
        self,
        specs: Sequence[RewardSpec],
        tokenizer_folder: Path | str | None = None,
        total_steps: int = 1,
        row: Row | None = None,
    ) -> None:
        job = Job(str(tokenizer_folder) if tokenizer_folder else None, total_steps)
        self._rules = [
            _Rule(spec, f"spec.rewards[{index}]", job, row) for index, spec in enumerate(specs) if spec.type != "model"
        ]

    async def score(self, row: Row, samples: Sequence[Sample]) -> list[dict[str, float | None]]:
        """Each sample's rewards by name. Names with a slash are for the log: KEY/error, and a reward's own numbers."""
        outcomes = await self.outcomes(row, samples)
        for rule in self._rules:
            rule.account(row, [sample[rule.spec.key] for sample in outcomes])
        return [self.flatten(sample) for sample in outcomes]

    async def outcomes(self, row: Row, samples: Sequence[Sample]) -> list[dict[str, Outcome]]:
        """The same with the errors' causes, which are left to the caller to report."""
        found = await asyncio.gather(*(rule.score(row, samples) for rule in self._rules))
        by_key = {rule.spec.key: outcomes for rule, outcomes in zip(self._rules, found, strict=True)}
        return [{key: outcomes[index] for key, outcomes in by_key.items()} for index in range(len(samples))]

    def flatten(self, outcomes: dict[str, Outcome]) -> dict[str, float | None]:
        rewards: dict[str, float | None] = {}
        for rule in self._rules:
            outcome = outcomes[rule.spec.key]
            rewards[rule.spec.key] = outcome.score
            rewards |= {f"{rule.spec.key}/{name}": value for name, value in outcome.details.items()}
            rewards[error_key(rule.spec)] = float(outcome.error is not None)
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


def check_rewards(specs: Sequence[RewardSpec], row: Row | None = None) -> None:
    """Fails now on a function that cannot be imported or called with this row's columns, or on a missing token."""
    with closing(RuleRewards(specs, row=row)) as rewards:
        asyncio.run(rewards.check())
