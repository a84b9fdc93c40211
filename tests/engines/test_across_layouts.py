"""Checkpoints and random weights do not depend on the layout or the backend."""

import pytest

from rljob_worker.runtime.ranks import Ranks
from tests.engines.cases import (
    Case,
    assert_close,
    assert_identical,
    batch_of,
    require,
    restore,
    save,
    step_groups,
    train,
    weights_of,
    zero,
)
from tests.support.ranks import run_ranks
from tests.support.tiny import tiny_model

RANDOM = {"randomWeights": True}


def relay(ranks, cases, folder, checkpoints):
    """Each case takes the last one's checkpoint and trains one step. All stay loaded, as an actor and a critic do."""
    engines = [case.engine(ranks, folder) for case in cases]
    for step, engine in enumerate(engines):
        if step:
            restore(engine, checkpoints / str(step - 1))
        train(engine, step_groups()[step % 3])
        save(engine, checkpoints / str(step))


@pytest.mark.parametrize(
    "cases",
    [
        [Case("fsdp", "p2"), Case("fsdp", "d2"), Case("mock", "m2")],
        pytest.param(
            [
                Case("deepspeed", "p2"),
                Case("deepspeed", "d2", **zero(3)),
                Case("megatron", "m2"),
                Case("fsdp", "d2"),
                Case("megatron", "p2"),
                Case("deepspeed", "m2"),
                Case("megatron", "d2"),
            ],
            marks=pytest.mark.slow,
        ),
    ],
    ids=["torch", "all"],
)
def test_a_checkpoint_goes_on_in_any_other_layout_and_backend(tmp_path, cases):
    require(*(case.backend for case in cases))
    folder = tiny_model(tmp_path / "model")
    unbroken, resumed = Case().engine(Ranks(), folder), Case().engine(Ranks(), folder)
    start = weights_of(unbroken)
    run_ranks(2, relay, cases, folder, tmp_path)
    restore(resumed, tmp_path / str(len(cases) - 1))
    for step in range(len(cases)):
        train(unbroken, step_groups()[step % 3])
    for (name, weight), (_, expected) in zip(resumed.weights(), unbroken.weights(), strict=True):
        assert_close(weight - start[name], expected - start[name], 1e-3, name)


def test_random_weights_and_new_heads_are_the_same_in_every_layout(tmp_path):
    folder = tiny_model(tmp_path)
    cases = [Case("fsdp", allocation, head="score", settings=RANDOM) for allocation in ("d2", "m2", "p2")]
    by_rank = run_ranks(2, lambda ranks: [weights_of(case.engine(ranks, folder, seed=5)) for case in cases])
    expected = weights_of(Case(head="score", settings=RANDOM).engine(Ranks(), folder, seed=5))
    for weights in by_rank[0] + by_rank[1]:
        assert_identical(weights, expected)


def test_a_frozen_model_that_cannot_be_split_folds_m_and_p_into_d(tmp_path):
    folder, batch = tiny_model(tmp_path, "distilbert", "score"), batch_of(step_groups()[0])

    def score(ranks, allocation):
        engine = Case("fsdp", allocation, head="score").engine(ranks, folder, trained=False, role="reward")
        return engine.forward(batch).scores, engine.data_parallel_shares(batch)

    for scores, shares in run_ranks(2, lambda ranks: [score(ranks, "m2"), score(ranks, "p2")])[1]:
        assert_close(scores, score(Ranks(), "d1")[0], 1e-5)
        assert len(shares) == 2 and all(shares)
        assert sorted(shares[0] + shares[1]) == list(range(len(batch)))
