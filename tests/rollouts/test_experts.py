"""The experts that the generator chose reach the batch, each beside its own token."""

import asyncio
import json
from array import array
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from rljob_api.errors import UserError
from rljob_api.spec.monitoring import ReplaySpec
from rljob_worker.core.records import Example, Group, Row, Sample, Tokens
from rljob_worker.generation.base import Completion, Sampling
from rljob_worker.rewards.rules import RuleRewards
from rljob_worker.rollouts.episode import Rules, SingleTurns, Task
from rljob_worker.rollouts.fleet.generator import FleetGenerator
from rljob_worker.runtime.ranks import Ranks
from rljob_worker.training.dealer import Dealer
from rljob_worker.training.replay import Replay
from tests.rollouts.agents.scripted import Script, hermes
from tests.rollouts.agents.test_tokens import QUESTION, dialogue_of, result
from tests.support.jobs import run_job, write_rows
from tests.support.shares import in_turns
from tests.support.tiny import tiny_model, tiny_tokenizer

EXAMPLE = Example(Row(0, "", "Q"), (Tokens([9, 10, 11], [False] * 3),))


def with_experts(request, completion):
    """A token's two experts are its position and its id."""
    ids = [*request.prompt, *request.generated, *completion.token_ids]
    wanted = range(request.experts_from, len(ids) - 1) if request.experts_from is not None else ()
    chosen = (each for at in wanted for each in (at, ids[at])) if completion.token_ids else ()
    return replace(completion, experts=array("h", chosen))


class InterruptedFleet(FleetGenerator):
    """Each call gives so many tokens."""

    def __init__(self, *counts):
        self.counts = list(counts)

    async def _send(self, turn, requests):
        count = self.counts.pop(0)
        values = array("i", range(20, 20 + count)), array("f", [0] * count), array("i", [0] * count)
        return [with_experts(r, Completion(*values, "interrupted" if self.counts else "stop")) for r in requests]


def sampled(generate, wants_experts=True):
    episodes = SingleTurns(Rules(tiny_tokenizer(), (), None, 0), RuleRewards([]))
    return Group(EXAMPLE, asyncio.run(episodes.run(Task.of(EXAMPLE, 2, Sampling(9), wants_experts), generate)))


def through_the_fleet(wants_experts=True):
    return sampled(lambda requests: InterruptedFleet(0, 2, 0, 1, 3).generate(None, requests), wants_experts)


def dealt(groups):
    return Dealer(Ranks(), in_turns(Ranks())).tokens(groups, step=1)[0]


def assert_in_place(batch):
    assert batch.experts.dtype == torch.int16
    lengths = batch.lengths.tolist()
    for ids, experts in zip(batch.tokens.split(lengths), batch.experts.split(lengths), strict=True):
        assert experts.tolist() == [*map(list, enumerate(ids[:-1].tolist())), [-1, -1]]


def test_an_interrupted_sample_has_the_experts_of_every_token_once():
    assert_in_place(batch := dealt([through_the_fleet()]))
    assert batch.lengths.tolist() == [9, 9]
    assert dealt([through_the_fleet(wants_experts=False)]).experts is None


def test_a_generator_that_names_no_experts_is_an_error():
    async def generate(requests):
        return [Completion(array("i", [5]), array("f", [0]), array("i", [0]), "stop") for _ in requests]

    with pytest.raises(UserError, match="routingReplay: the generator named 0 experts"):
        sampled(generate)


def test_an_agents_later_turns_and_branches_ask_only_for_what_is_new():
    script, asked = Script([hermes("echo")] * 3), []
    dialogue, answer = dialogue_of(script)

    async def generate(request):
        asked.append(request.experts_from)
        return with_experts(request, (await script.generate([request]))[0])

    dialogue.generate, dialogue.wants_experts = generate, True
    first = answer(QUESTION)
    second = answer([*first.messages, result("one")])
    answer([*second.messages, result()])
    answer([*first.messages, result("another")])
    answer(QUESTION[1:])
    assert asked == [0, first.length - 1, second.length - 1, first.length - 1, 0]
    traces = tuple(sequence.trace() for sequence in dialogue.sequences)
    assert len(traces) == 3
    assert_in_place(dealt([Group(EXAMPLE, (Sample(traces, False, ""),))]))


class Selector:
    def __init__(self, choose):
        self.call = lambda _, step, fresh, kept: choose(kept)


@pytest.mark.parametrize("select", [None, Selector(list)])
def test_the_replay_buffer_and_its_checkpoint_keep_them(select):
    schedule = SimpleNamespace(example=lambda epoch, row: EXAMPLE)
    saved, resumed = (Replay(ReplaySpec(keepSteps=2), select, schedule, 0) for _ in range(2))
    saved.choose(1, [through_the_fleet()])
    resumed.load_state(json.loads(json.dumps(saved.state())))
    assert_in_place(dealt(resumed.choose(2, [through_the_fleet()])[-1:]))


def test_tokens_that_a_selector_rewrote_have_no_known_experts():
    def rewrite(kept):
        return [replace(g, samples=(replace(g.samples[0], token_ids=[7] * 6), g.samples[1])) for g in kept]

    replay = Replay(ReplaySpec(keepSteps=2), Selector(rewrite), None, 0)
    replay.choose(1, [through_the_fleet()])
    batch = dealt(replay.choose(2, []))
    assert batch.select([0]).experts.unique().tolist() == [-1]
    assert_in_place(batch.select([1]))


@pytest.mark.slow
def test_a_job_replays_what_its_servers_chose_under_older_weights(tmp_path):
    (tmp_path / "mine.py").write_text("def f(completion_ids, **_):\n    return [sum(i) % 7 for i in completion_ids]\n")
    model = tiny_model(tmp_path / "model", "qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16)
    rows = [{"path": write_rows(tmp_path / "rows.jsonl", [{"prompt": f"Row {number}"} for number in range(4)])}]
    spec = {
        "algorithm": {"name": "grpo", "samplesPerPrompt": 4, "routingReplay": True, "maxStaleness": 1},
        "models": {"actor": {"path": str(model), "optimizer": {"learningRate": 3e-2}}},
        "rewards": [{"type": "python", "function": "mine:f"}],
        "data": {"train": rows, "eval": rows},
        "sampling": {"maxNewTokens": 8},
        "allocation": "hf.d1m1p1+d2m1p1",
        "replay": {"keepSteps": 2},
        "batchSize": 2,
        "steps": 3,
    }
    _, first, *_, last = run_job(spec, tmp_path).metrics
    assert first["experts/disagreement"] == 0 < last["experts/disagreement"]
    assert first["logprob_mismatch_max"] < 1e-4
