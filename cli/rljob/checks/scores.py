"""The lines of `rljob score`."""

import asyncio
import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import islice
from typing import Any

from rljob.checks.subject import Subject
from rljob_api.errors import ManifestError, UserError
from rljob_api.plan import make_plan
from rljob_worker.core.records import Example, Group, Row, Sample
from rljob_worker.data.conversations import as_plain_text
from rljob_worker.data.problems import DataError
from rljob_worker.data.rows import Rows, check_answers
from rljob_worker.rewards.rules import RuleRewards
from rljob_worker.rewards.total import total_reward

_ROWS_AT_ONCE = 64

_AddModelRewards = Callable[[list[Group]], list[Group]]


def score_rows(subject: Subject, emit: Callable[[dict[str, Any]], None]) -> None:
    """A row on which a reward fails has no `reward`, and after the last row that is an error."""
    spec = subject.spec
    if spec.agent and not spec.rewards:
        raise ManifestError("spec.agent: its reward comes from playing an episode. Use `rljob sample`.")
    if not spec.rewards:
        raise ManifestError(f"spec.rewards: {spec.algorithm.name} has none, so there is nothing to score with.")
    with closing(Rows(spec, subject.data_sources(), blind=subject.blind)) as rows:
        if without := next((row for row in rows if row.completion is None), None):
            raise DataError(
                f"{without.where}: has no completion to score. "
                "Put one in a `completion` column, or name its column with `columns: {completion: NAME}`."
            )
        check_answers(rows, spec)
        tokenizer = os.path.expanduser(spec.models.actor.path or "")
        rules = RuleRewards(spec.rewards, tokenizer, spec.steps or 1)
        with closing(rules), _model_rewards(subject) as add_model_rewards:
            problems = asyncio.run(_score(subject, rows.with_whole_images(), rules, add_model_rewards, emit))
    if problems:
        raise UserError(problems)


async def _score(
    subject: Subject,
    rows: Iterator[Row],
    rules: RuleRewards,
    add_model_rewards: _AddModelRewards,
    emit: Callable[[dict[str, Any]], None],
) -> str:
    """Gives a summary of the errors, if there were any."""
    specs, failed, first = subject.spec.rewards, 0, ""
    while some := list(islice(rows, _ROWS_AT_ONCE)):
        samples = [Sample((), False, as_plain_text(row.completion or "")) for row in some]
        groups = add_model_rewards([Group(Example(r, ()), (s,)) for r, s in zip(some, samples, strict=True)])
        found = await asyncio.gather(*(rules.grades(group.example.row, group.samples) for group in groups))
        for group, (grades,) in zip(groups, found, strict=True):
            rewards = group.samples[0].rewards | rules.flatten(grades)
            shown = {name: value for name, value in rewards.items() if not name.endswith("/error")}
            if errors := {key: grade.error for key, grade in grades.items() if grade.error}:
                failed += 1
                first = first or f"{group.example.row.where}: {': '.join(next(iter(errors.items())))}"
                emit({"reward": None, "rewards": shown, "errors": errors})
            else:
                emit({"reward": total_reward(specs, rewards), "rewards": shown})
    return f"a reward failed on {failed} of the rows, first on {first}" if failed else ""


@contextmanager
def _model_rewards(subject: Subject) -> Iterator[_AddModelRewards]:
    spec = subject.spec
    if all(reward.type != "model" for reward in spec.rewards):
        yield lambda groups: groups
        return

    import torch

    from rljob_api.allocation import Layout
    from rljob_worker.replicas.models import Models
    from rljob_worker.rewards.model import score_with_models
    from rljob_worker.runtime.ranks import Ranks
    from rljob_worker.runtime.reporting import Reporter

    plan = make_plan(spec)
    alone = (replace(r, layout=Layout(), backend="hf", offloaded=False) for r in plan.replicas if r.role == "reward")
    on_gpu = spec.accelerator != "cpu" and torch.cuda.is_available()
    ranks = Ranks(device=torch.device("cuda:0" if on_gpu else "cpu"))
    with subject.model_sources() as sources:
        models = Models.load(spec, replace(plan, replicas=tuple(alone)), sources, ranks, Reporter())
        yield lambda groups: score_with_models(groups, spec.rewards, models)
