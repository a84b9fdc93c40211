"""Rows of an agent's job are checked against its environments while they are read."""

import pytest

from rljob_api.spec.agent import AgentSpec
from rljob_worker.core.records import Row
from rljob_worker.data.environments import check_environment
from rljob_worker.data.problems import BadRow

ENVIRONMENTS = [{"type": "python", "factory": "a:B", "name": "shop"}, {"type": "verifiers", "id": "q", "name": "quiz"}]


@pytest.mark.parametrize(
    ("prompt", "columns", "problem"),
    [
        ("Buy.", {}, "Name one of shop, quiz"),
        ("Buy.", {"environment": "shpo"}, "Did you mean `shop`"),
        ("", {"environment": "quiz", "task": -1}, "no whole number"),
        ("Mine.", {"environment": "quiz", "task": 1}, "brings its own"),
    ],
)
def test_a_row_that_no_environment_can_play_is_bad(prompt, columns, problem):
    with pytest.raises(BadRow, match=problem):
        check_environment(Row(0, "rows", prompt, columns=columns), AgentSpec(environments=ENVIRONMENTS))
