"""Episodes with tokens that have no loss, and with several sequences, against plain computations."""

import random
import statistics
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from rljob_worker.algorithms import Batch, Outputs
from rljob_worker.algorithms.create import create_algorithm
from rljob_worker.core.records import Example, Group, Row, Sample, Tokens, Trace
from rljob_worker.core.stats import Stats
from rljob_worker.runtime.ranks import Ranks
from tests.algorithms.steps import Plain, step_spec, train_step
from tests.support.ranks import run_ranks
from tests.support.tiny import plain_logprobs, plain_model

SEQUENCES = [[1, 3, 2], [2, 1]]  # of each group's episodes
REWARDS = [[1.0, 0.0, 0.25], [-1.0, 0.5]]


def episodes_by_group():
    """A sequence is a prompt, a turn, a tool's result and another turn."""
    chance = random.Random(0)

    def sequence(prompt):
        mask = [has_loss for has_loss in (True, False, True) for _ in range(chance.randint(1, 4))]
        return Tokens(prompt + [chance.randrange(10, 200) for _ in mask], [False] * len(prompt) + mask)

    return [[[sequence([7, 8 + n]) for _ in range(count)] for count in counts] for n, counts in enumerate(SEQUENCES)]


def dealt(actor, dealer):
    def trace(tokens):
        logprobs = plain_logprobs(model, tokens).detach().numpy()
        return Trace(np.int32(tokens.ids), np.array(tokens.loss_mask), logprobs, np.zeros(len(logprobs), np.int32))

    model = plain_model(actor)
    row = Example(Row(0, "", ""), ())
    groups = [Group(row, [Sample(tuple(map(trace, each)), False, "") for each in g]) for g in episodes_by_group()]
    return dealer.samples(groups, [reward for rewards in REWARDS for reward in rewards], step=1)


def logprobs_of(model, episode):
    return torch.cat([plain_logprobs(model, sequence) for sequence in episode])


@pytest.mark.parametrize(("averaging", "size"), [("token", 1), ("sequence", 3)])
def test_grpo_gives_an_episode_one_advantage_and_one_place_in_the_average(actor, averaging, size):
    plain, losses = Plain(actor), []
    for episodes, rewards in zip(episodes_by_group(), REWARDS, strict=True):
        for episode, reward in zip(episodes, rewards, strict=True):
            advantage = (reward - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-4)
            logprobs = logprobs_of(plain.model, episode)
            losses.append(-advantage * (logprobs - logprobs.detach()).exp())
    plain.update(torch.cat(losses).mean() if averaging == "token" else sum(map(torch.mean, losses)) / len(losses))

    spec = step_spec(actor, {"name": "grpo", "lossAveraging": averaging}, allocation=f"d{size}")
    step = run_ranks(size, train_step, spec, partial(dealt, actor))[-1]
    plain.assert_equals(step)
    assert step.metrics["logprob_mismatch_max"] < 1e-4


def test_online_dpo_pairs_whole_episodes(actor, other_model):
    def score(episode):
        return 0.5 * (logprobs_of(plain.model, episode) - logprobs_of(plain_model(other_model), episode).detach()).sum()

    plain, (first, second) = Plain(actor), episodes_by_group()
    margins = torch.stack([score(first[0]) - score(first[1]), score(second[1]) - score(second[0])])
    plain.update(-F.logsigmoid(margins).mean())

    spec = step_spec(actor, {"name": "onlineDpo", "beta": 0.5}, {"reference": other_model}, allocation="d2")
    step = run_ranks(2, train_step, spec, partial(dealt, actor))[-1]
    plain.assert_equals(step)
    assert step.metrics["margin"] == pytest.approx(margins.mean().item(), abs=1e-4)


def prepared(algorithm, masks, rewards, episodes):
    """With a critic that values everything at 0."""
    spec = step_spec("unread", algorithm)
    batch = Batch.of([[Tokens([1] * len(mask), list(map(bool, mask))) for mask in masks]])
    batch = batch.with_per_sequence(reward=torch.tensor(rewards), episode=torch.tensor(episodes))
    critic = SimpleNamespace(forward=lambda _, batch: Outputs(values=torch.zeros(int(batch.loss_mask.sum()))))
    return create_algorithm(spec, Stats(Ranks())).prepare(batch, critic).per_token


@pytest.mark.parametrize(("gamma", "returns"), [(1.0, [1, 1, 1, 1]), (0.5, [0.125, 0.25, 0.5, 1])])
def test_the_reward_lies_on_the_last_sampled_token_and_a_tools_tokens_take_no_discount(gamma, returns):
    algorithm = {"name": "ppo", "gamma": gamma, "gaeLambda": 1.0}
    assert prepared(algorithm, [[0, 1, 1, 0, 0, 1, 1, 0, 0]], [1.0], [0])["returns"].tolist() == returns


@pytest.mark.parametrize("first", [[[0, 1]] * 2, [[0, 1, 0, 1]] * 5])
def test_the_baseline_does_not_depend_on_how_long_an_episode_went_on(first):
    rewards, episodes = [1.0] * len(first) + [0.5], [0] * len(first) + [1]
    advantages = prepared({"name": "grpo", "advantageScale": "none"}, [*first, [0, 1]], rewards, episodes)["advantage"]
    assert advantages.tolist() == [1 - 0.75] * (len(advantages) - 1) + [0.5 - 0.75]
