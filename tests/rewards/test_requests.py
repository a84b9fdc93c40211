"""What reaches a reward process: ids only if the function can read them, and everything as it was."""

import asyncio
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from rljob_api.spec.rewards import RewardSpec
from rljob_worker.core.records import Sample, Trace
from rljob_worker.rewards.rules import RuleRewards
from tests.rewards.helpers import ROW, function

IDS = [0, 70_000, 2**31 - 1]
TRACE = Trace.completing([1], IDS, [0, 0, 0], [3, 3, 3])


def grade(spec, row=ROW, text="4", trace=TRACE):
    with closing(RuleRewards([spec])) as rewards:
        (grades,) = asyncio.run(rewards.grades(row, [Sample((trace,), False, text)]))
    return grades[spec.key].error or grades[spec.key].score


@pytest.mark.parametrize("ids", [IDS, np.array(IDS, np.int32), np.repeat(IDS, 2)[::2]], ids=["list", "int32", "view"])
def test_ids_and_the_step_arrive_as_plain_integers(ids):
    source = f"""
        import json
        def f(completion_ids, trainer_state):
            return [json.dumps([completion_ids, trainer_state.global_step]) == "[[{IDS}], 5]"]
        """
    assert grade(function(source), trace=Trace.completing([1], ids, [0, 0, 0], [4, 5, 5])) == 1


@pytest.mark.parametrize(
    ("parameters", "ids"),
    [
        ("completions, **more", "more['completion_ids']"),
        ("completions, Completion_IDs", "Completion_IDs"),
        ("completions, completion_ids=None", "completion_ids"),
        ("asked, said, tokens", "tokens"),
    ],
)
def test_every_way_to_ask_for_ids_gets_them(parameters, ids):
    assert grade(function(f"def f({parameters}): return [{ids} == [{IDS}]]", signature="trl")) == 1


@pytest.mark.parametrize(
    "source", ["def f(prompts, completions): return [1]", "def f(solution_str, **_): return 1", ""]
)
def test_ids_are_not_touched_for_a_reward_that_cannot_read_them(source):
    spec = function(source) if source else RewardSpec(type="math")
    assert grade(spec, trace=replace(TRACE, ids=object())) == 1


@pytest.mark.parametrize("kind", ["", "async "])
def test_a_long_text_and_a_long_number_arrive_unchanged(kind):
    source = f"{kind}def f(completions, n): return [completions == ['é\\0\\ud83d' * 10**6] and n == [10**30]]"
    assert grade(function(source), replace(ROW, columns={"n": 10**30}), text="é\0\ud83d" * 10**6) == 1
