"""What a step's times say about the number of servers."""

import pytest

from rljob_operator.dashboard.step_time import step_time
from rljob_operator.jobs.curves import Curves
from rljob_operator.jobs.summary import plan_of
from tests.support.manifests import grpo_with


@pytest.mark.parametrize(
    ("allocation", "waited", "advice"),
    [
        ("vllm.d2m1p1+d1m1p1", 6, "should help: the trainer waits for rollouts for 60%"),
        ("vllm.d2m1p1+d1m1p1", 0.1, "would not help: the trainer waits for only 1% of a step. Fewer may do."),
        ("d1m1p1", 6, "With a decoupled allocation"),
    ],
)
def test_advice_on_generation_servers(allocation, waited, advice):
    curves = Curves(16)
    curves.extend([{"step": 1, "step_seconds": 10, "time/rollouts": waited, "time/actor_train": 3}])
    found = step_time(curves.as_json(), plan_of(grpo_with(f"allocation={allocation}")), max_staleness=1)
    assert advice in found["advice"]
    assert [part["seconds"] for part in found["parts"]] == pytest.approx([waited, 3, 7 - waited])
