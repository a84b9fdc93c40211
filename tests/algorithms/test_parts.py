"""The learning-rate schedule, statistics and the rules of spec.algorithm."""

import pytest
import torch
import transformers

from rljob_api.errors import ManifestError
from rljob_api.spec.models import OptimizerSpec
from rljob_worker.algorithms.create import create_algorithm
from rljob_worker.core.stats import Stats
from rljob_worker.runtime.ranks import Ranks
from rljob_worker.training.learning_rate import learning_rate
from tests.algorithms.steps import step_spec
from tests.support.ranks import run_ranks


def rates(steps, **settings):
    return [learning_rate(OptimizerSpec(learning_rate=1, **settings), step, steps) for step in range(1, steps + 1)]


@pytest.mark.parametrize("schedule", ["linear", "cosine"])
def test_after_warm_up_the_rate_is_that_of_transformers(schedule):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    (theirs,) = transformers.get_scheduler(schedule, optimizer, 4, 20).lr_lambdas
    expected = [0.25, 0.5, 0.75, 1, *map(theirs, range(4, 20))]
    assert rates(20, schedule=schedule, warmup_steps=4) == pytest.approx(expected)


def test_the_rate_falls_toward_its_floor_and_is_never_zero():
    assert rates(4, schedule="linear", min_learning_rate_ratio=0.6) == pytest.approx([1, 0.9, 0.8, 0.7])
    assert rates(1, schedule="cosine") == rates(1, warmup_ratio=1) == [1]
    assert rates(2, schedule="cosine", warmup_steps=4) == [0.25, 0.5]
    assert rates(100, warmup_ratio=0.07).index(1) == 6


def record(ranks):
    stats = Stats(ranks)
    with stats.scope("outer"), stats.scope("inner"):
        stats.mean("mean", [1, 1, 1])
        stats.mean("mean", torch.tensor([5.0]))
        stats.mean("nothing", [])
    for values in ([2, 7], [4]):
        stats.total("total", values)
        stats.minimum("least", values)
        stats.maximum("most", values)
    with stats.timed(f"rank{ranks.rank}"):
        pass
    return stats.collect(), stats.collect()


def test_statistics_have_scopes_and_true_denominators_and_are_equal_on_all_ranks():
    (metrics, afterwards), (other, _) = run_ranks(2, record)
    assert metrics == other
    assert [metrics.pop(name) > 0 for name in ("time/rank0", "time/rank1", "memory/peak_host_bytes")] == [True] * 3
    assert metrics == {"outer/inner/mean": 2, "total": 13, "least": 2, "most": 7}
    assert list(afterwards) == ["memory/peak_host_bytes"]


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        ({"name": "gpro"}, "Did you mean `grpo`"),
        ({"name": "sft", "beta": 0.2}, "algorithm.beta: sft has no such setting"),
        ({"name": "onlineDpo", "samplesPerPrompt": 1}, "algorithm.samplesPerPrompt: .* 2 or more"),
        ({"name": "mine:Mine"}, "algorithm.calls: list the calls"),
        ({"name": "mine:Mine", "calls": ["actor_train"], "rows": "prompt"}, "algorithm.rows"),
    ],
)
def test_settings_that_cannot_work_are_refused(algorithm, message):
    with pytest.raises(ManifestError, match=message):
        step_spec("model", algorithm)


HELD_OUT = {"train": [{"path": "a.jsonl"}], "eval": [{"path": "b.jsonl"}]}


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("eval", {"rewards": [{"type": "math"}], "replay": {"keepSteps": 1}}, "replay: eval has no training steps"),
        ("grpo", {"evaluation": {"temperature": 0}}, "evaluation.temperature: there is nothing to evaluate"),
        ("sft", {"data": HELD_OUT, "evaluation": {"postProcess": "a:b"}}, "evaluation.postProcess: sft is evaluated"),
    ],
)
def test_fields_that_would_do_nothing_are_refused(name, fields, message):
    with pytest.raises(ManifestError, match=message):
        step_spec("model", {"name": name}, **fields)


def test_an_algorithms_args_come_in_the_order_that_a_cluster_gives_them(actor):
    settings = {
        "name": "rljob_worker.algorithms.sft:Sft",
        "calls": ["actor_train"],
        "args": {"b": {"z": 1, "y": 2}, "a": 3},
    }
    args = create_algorithm(step_spec(actor, settings), Stats(Ranks())).settings.args
    assert (list(args), list(args["b"])) == (["a", "b"], ["y", "z"])
