"""Checkpoints and random weights do not depend on the layout or the backend."""

import pytest

from rljob_api.errors import UserError
from rljob_worker.runtime.ranks import Ranks
from tests.engines.cases import (
    SIZES,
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


def mixtures(*allocations):
    return [Case(text.rpartition(":")[0] or "fsdp", text, "qwen3_moe") for text in allocations]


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
        pytest.param(mixtures("c2", "d2e2", "megatron:d2e2", "c2e2", "d2", "d2e2", "c2"), marks=pytest.mark.slow),
        pytest.param(mixtures("d2c2", "d4e2", "megatron:d4e2", "d2c2e4", "c2m2e2", "d2c2"), marks=pytest.mark.slow),
    ],
    ids=["torch", "all", "experts-on-two", "experts-on-four"],
)
def test_a_checkpoint_goes_on_in_any_other_layout_and_backend(tmp_path, cases):
    require(*(case.backend for case in cases))
    folder = tiny_model(tmp_path / "model", cases[0].architecture, **SIZES.get(cases[0].architecture, {}))
    unbroken, resumed = Case().engine(Ranks(), folder), Case().engine(Ranks(), folder)
    start = weights_of(unbroken)
    run_ranks(cases[0].layout.devices, relay, cases, folder, tmp_path)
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


@pytest.mark.slow
def test_a_checkpoint_of_two_ranks_goes_on_in_four_and_back(tmp_path):
    folder = tiny_model(tmp_path / "model", "qwen3_moe", **SIZES["qwen3_moe"])
    cases, unbroken = mixtures("c2e2", "d2c2", "d2e2"), Case().engine(Ranks(), folder)
    start = weights_of(unbroken)

    def go_on(ranks, step):
        engine = cases[step].engine(ranks, folder)
        train(restore(engine, tmp_path / str(step - 1)) if step else engine, step_groups()[step])
        save(engine, tmp_path / str(step))
        return weights_of(engine)

    for step, case in enumerate(cases):
        weights = run_ranks(case.layout.devices, go_on, step)[-1]
        train(unbroken, step_groups()[step])
    for name, expected in unbroken.weights():
        assert_close(weights[name] - start[name], expected - start[name], 1e-3, name)


def test_a_dense_model_that_only_runs_forward_ignores_e_and_a_trained_one_is_refused(tmp_path):
    folder, batch, case = tiny_model(tmp_path), batch_of(step_groups()[0]), Case("fsdp", "c2e2")
    logprobs = run_ranks(2, lambda ranks: case.engine(ranks, folder, trained=False).forward(batch).logprobs)[1]
    assert_close(logprobs, Case().engine(Ranks(), folder).forward(batch).logprobs, 1e-5)
    with pytest.raises(UserError, match=r"cannot be split by e, having no experts.*give it d1m1p1c2\."):
        case.engine(Ranks(), folder)
