"""A call that runs out of memory is made again with smaller micro-batches, and comes to the same."""

import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rljob_api.errors import UserError
from rljob_worker.runtime.out_of_memory import RestartSmaller
from rljob_worker.runtime.ranks import Ranks
from tests.engines.cases import SIZES, WANTS, Case, assert_close, batch_of, loss_of, require, train, weights_of
from tests.support.ranks import run_ranks
from tests.support.tiny import random_groups, tiny_model

GROUPS = random_groups([(3, 5, 4), (2, 6, 3), (4, 4), (3, 2, 5), (5, 3, 3), (2, 4, 4), (3, 5), (4, 2, 3)], seed=1)
BUDGET = 24


def allocate_too_much():
    torch.empty(1 << 60, dtype=torch.uint8)


class Shortage(TorchDispatchMode):
    """Counts the operations that make a tensor while the model runs, and lets the allocator refuse one of them."""

    def __init__(self, engine, fails_at=None):
        super().__init__()
        self.count, self._fails_at, passes = 0, fails_at, engine._pass_over

        def watched(work):
            with self:
                passes(work)

        engine._pass_over = watched

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        if operation.namespace == "aten" and not (operation.is_view or operation._schema.is_mutable):
            self.count += 1
            if self.count == self._fails_at:
                allocate_too_much()
        return operation(*arguments, **options or {})


def run(engine):
    outputs = engine.forward(batch_of(GROUPS), WANTS)
    results = [train(engine, GROUPS) for _ in range(2)]
    return {"logprobs": outputs.logprobs, "results": [(r.loss, r.grad_norm) for r in results]} | weights_of(engine)


def fail_here_and_there(ranks, case, folder, keeps_whole, trials):
    def engine(**config):
        return case.engine(ranks, folder, max_tokens=BUDGET, keeps_whole=keeps_whole, **config)

    counted = Shortage(unbroken := engine())
    expected, draw = run(unbroken), random.Random(0)
    for trial in range(trials):
        # Spread over the three calls. Now one rank fails, now several at different places.
        places = [(trial + draw.random()) / trials for _ in range(ranks.size)]
        fails = ranks.rank == trial % ranks.size or trial % 3 == 2
        warnings = []
        Shortage(broken := engine(warn=warnings.append), 1 + int(places[ranks.rank] * counted.count) if fails else None)
        actual = run(broken)
        assert warnings and "ran out of memory, so micro-batches now have up to 12 tokens" in warnings[0]
        for name, value in expected.items():
            assert_close(actual[name], value, 2e-5, f"trial {trial}: {name}")


@pytest.mark.parametrize(
    ("case", "keeps_whole", "trials"),
    [
        (Case("fsdp", "d2"), False, 2),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in (
                (Case("fsdp", "d2"), True, 9),
                (Case("fsdp", "d3", settings={"activationCheckpointing": True}), False, 12),
                (Case("fsdp", "d2", "qwen3_moe", settings={"balancingCoefficient": 0.1}), False, 4),
                (Case("fsdp", "d2", settings={"lora": {"rank": 2}}, label="lora"), True, 4),
                (Case(), False, 4),
                (Case("mock", "d2"), False, 3),
            )
        ),
    ],
    ids=str,
)
def test_wherever_an_allocation_fails_the_result_is_the_same(tmp_path, case, keeps_whole, trials):
    folder = tiny_model(tmp_path, case.architecture, **SIZES.get(case.architecture, {}))
    run_ranks(case.layout.devices, fail_here_and_there, case, folder, keeps_whole, trials)


def loss_within(tokens):
    def loss(batch, outputs):
        if len(outputs.logprobs) > tokens:
            allocate_too_much()
        return loss_of(batch, outputs)

    return loss


def test_it_halves_until_it_fits_and_then_stays_there(tmp_path):
    warnings = []
    engine = Case().engine(Ranks(), tiny_model(tmp_path), max_tokens=4096, warn=warnings.append)
    assert train(engine, GROUPS, loss_within(20)).updated and len(warnings) == 3
    assert train(engine, GROUPS, loss_within(20)).updated and len(warnings) == 3


def test_a_sequence_that_does_not_fit_alone_ends_the_job(tmp_path):
    engine = Case().engine(Ranks(), tiny_model(tmp_path), max_tokens=4096)
    with pytest.raises(UserError, match="no smaller micro-batch would help: its longest sequence has 8 tokens"):
        train(engine, GROUPS, loss_within(0))


def budget_asked_for(ranks, case, folder):
    with pytest.raises(RestartSmaller) as raised:
        train(case.engine(ranks, folder, max_tokens=BUDGET), GROUPS, loss_within(0))
    return raised.value.tokens


@pytest.mark.slow
@pytest.mark.parametrize("case", [Case("fsdp", "m2"), Case("deepspeed", "d2"), Case("megatron", "d2")], ids=str)
def test_other_layouts_and_backends_ask_for_a_restart(tmp_path, case):
    require(case.backend)
    assert run_ranks(2, budget_asked_for, case, tiny_model(tmp_path)) == [BUDGET // 2] * 2
