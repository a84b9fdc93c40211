"""The lines of `rljob score`."""

import asyncio
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import groupby, islice
from typing import Any

from rljob.checks.logged import Line, Logged
from rljob.checks.subject import Subject
from rljob_api.errors import ManifestError, UserError
from rljob_api.plan import make_plan
from rljob_worker.core.records import Example, Group, Sample
from rljob_worker.data.conversations import as_plain_text
from rljob_worker.data.problems import DataError
from rljob_worker.data.rows import Rows, check_answers
from rljob_worker.rewards.grade import Grade
from rljob_worker.rewards.notices import ErrorNotices, in_full
from rljob_worker.rewards.rules import RuleRewards
from rljob_worker.rewards.total import total_reward

_ROWS_AT_ONCE = 64

_AddModelRewards = Callable[[list[Group]], list[Group]]
_Groups = Iterator[tuple[Group, list[dict[str, Any]]]]  # with what is printed beside each sample's rewards


def score_rows(subject: Subject, emit: Callable[[dict[str, Any]], None], logged: Logged | None = None) -> None:
    """A completion on which a reward fails has no `reward`, and after the last one that is an error."""
    spec = subject.spec
    if spec.agent and not spec.rewards:
        raise ManifestError("spec.agent: its reward comes from playing an episode. Use `rljob sample`.")
    if not spec.rewards:
        raise ManifestError(f"spec.rewards: {spec.algorithm.name} has none, so there is nothing to score with.")
    with _groups(subject, logged) as groups:
        tokenizer = os.path.expanduser(spec.models.actor.path or "")
        rules = RuleRewards(spec.rewards, tokenizer, spec.steps or 1)
        with closing(rules), _model_rewards(subject) as add_model_rewards:
            failed, first = asyncio.run(_score(subject, groups, rules, add_model_rewards, emit))
    if failed:
        raise UserError(f"a reward failed on {failed} of the {'samples' if logged else 'rows'}, first on {first}")


@contextmanager
def _groups(subject: Subject, logged: Logged | None) -> Iterator[_Groups]:
    if logged:
        yield ((group, list(map(_shown, lines))) for group, lines in logged.groups(subject))
        return
    with closing(Rows(subject.spec, subject.data_sources(), blind=subject.blind)) as rows:
        if without := next((row for row in rows if row.completion is None), None):
            raise DataError(
                f"{without.where}: has no completion to score. Put one in a `completion` column, name its column "
                "with `columns: {completion: NAME}`, or score a run's own with --samples."
            )
        check_answers(rows)
        yield _of_rows(rows, ranked=any(reward.mode == "rank" for reward in subject.spec.rewards))


def _of_rows(rows: Rows, ranked: bool) -> _Groups:
    """To be ranked, neighbours that differ only in their completion are a group."""
    for _, same in groupby(
        rows.with_whole_images(), lambda row: (row.source, row.prompt, row.answer, row.images) if ranked else row.id
    ):
        members = list(same)
        samples = tuple(Sample((), False, as_plain_text(row.completion or "")) for row in members)
        yield Group(Example(members[0], ()), samples), [{}] * len(samples)


def _shown(line: Line) -> dict[str, Any]:
    return line.model_dump(include={"step", "source", "row", "completion"}) | {"was": line.reward}


async def _score(
    subject: Subject,
    groups: _Groups,
    rules: RuleRewards,
    add_model_rewards: _AddModelRewards,
    emit: Callable[[dict[str, Any]], None],
) -> tuple[int, str]:
    """How many completions had an error, and the first."""

    async def grade(group: Group) -> list[dict[str, Grade]]:
        whole = [sample for sample in group.samples if not sample.broken]
        found = iter(await rules.grades(group.example.row, whole) if whole else ())
        return [{} if sample.broken else next(found) for sample in group.samples]

    specs, notices, failed, first = subject.spec.summed_rewards, ErrorNotices(), 0, ""
    while some := list(islice(groups, _ROWS_AT_ONCE)):
        scored = add_model_rewards([group for group, _ in some])
        for group, (_, beside), found in zip(scored, some, await asyncio.gather(*map(grade, scored)), strict=True):
            for sample, line, grades in zip(group.samples, beside, found, strict=True):
                rewards, where = sample.rewards | rules.flatten(grades), group.example.row.where
                errors = {key: grade.error for key, grade in grades.items() if grade.error}
                shown = {name: value for name, value in rewards.items() if not name.endswith("/error")}
                reward = None if errors or sample.broken else total_reward(specs, rewards)
                emit(line | {"reward": reward, "rewards": shown} | ({"errors": errors} if errors else {}))
                failed += bool(errors)
                for key, error in errors.items():
                    first = first or f"{where}: {key}: {error}"
                    if notices.is_news(error):
                        print(f"{key} failed on {where}:\n{in_full(grades[key], sample.text)}\n", file=sys.stderr)
    return failed, first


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
