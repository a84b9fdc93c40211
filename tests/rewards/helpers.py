import asyncio
import textwrap
from contextlib import closing
from pathlib import Path

from rljob_api.spec.rewards import RewardSpec
from rljob_worker.core.records import Row, Sample, Trace
from rljob_worker.rewards.rules import RuleRewards

ROW = Row(0, "quiz", "Q", answer="4", columns={"Level": 2, "answer": 4}, where="quiz.jsonl, line 1")


def sample(text):
    return Sample((Trace.completing([1], [7] * len(text), [0] * len(text), [3] * len(text)),), False, text)


def function(source, **fields):
    """A python reward whose function is `f` in this source."""
    Path("mine.py").write_text(textwrap.dedent(source))
    return RewardSpec.model_validate({"type": "python", "function": "mine:f", "concurrency": 1} | fields)


def score(spec, *groups, row=ROW, at_once=False):
    """Each group's rewards. A group is its completions, or a row and its completions."""

    async def run():
        pairs = [group if isinstance(group, tuple) else (row, group) for group in groups]
        if at_once:
            return await asyncio.gather(*(rewards.score(row, list(map(sample, texts))) for row, texts in pairs))
        return [await rewards.score(row, list(map(sample, texts))) for row, texts in pairs]

    with closing(RuleRewards([spec])) as rewards:
        return asyncio.run(run())


def values(groups, key="f"):
    return [[rewards[key] for rewards in group] for group in groups]
