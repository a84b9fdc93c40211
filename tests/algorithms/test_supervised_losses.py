"""The losses of SFT and of the algorithms that learn from pairs, against plain computations and against TRL's."""

import math

import pytest
import torch
from torch.nn.functional import logsigmoid

from rljob_worker.core.batch import Batch
from rljob_worker.core.records import Tokens
from rljob_worker.runtime.ranks import Ranks
from tests.algorithms.steps import Plain, plain_entropies, rollouts_of, step_spec, train_step
from tests.support.ranks import run_ranks
from tests.support.tiny import plain_logprobs, plain_model, random_groups, tiny_model

TWO_TURNS = Tokens(list(range(10, 20)), [False, False, True, True, False, False, False, True, True, True])
ANSWERS = [TWO_TURNS, *(group[0] for group in random_groups([(3, 12), (9, 1), (4, 4), (2, 7)]))]
PAIRS = random_groups([(4, 3, 9), (7, 6, 2), (3, 5, 5)])


def test_sft_equals_the_plain_computation(actor):
    step = train_step(Ranks(), step_spec(actor, {"name": "sft"}), Batch.of([[answer] for answer in ANSWERS]))
    plain = Plain(actor)
    logprobs = [plain_logprobs(plain.model, answer) for answer in ANSWERS]
    logits = torch.cat([plain.model(torch.tensor([a.ids])).logits[0, :-1][a.loss_mask[1:]] for a in ANSWERS])
    expected = {
        "perplexity": sum(math.exp(-each.mean().item()) for each in logprobs) / len(ANSWERS),
        "logit_min": logits.min().item(),
        "logit_max": logits.max().item(),
        "tokens": 52,
        "prompt_tokens": 23,
        "completion_tokens": 29,
    }
    assert {name: step.metrics[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    plain.update(-torch.cat(logprobs).mean())
    plain.assert_equals(step)


@pytest.mark.parametrize("normalization", ["global", "perRank"])
def test_sft_on_two_ranks_is_normalised_as_chosen(actor, normalization):
    spec = step_spec(actor, {"name": "sft", "lossNormalization": normalization}, allocation="d2")
    step = run_ranks(2, train_step, spec, Batch.of([[answer] for answer in ANSWERS]))[1]
    plain, shares = Plain(actor), step.shares if normalization == "perRank" else [range(len(ANSWERS))]
    means = [torch.cat([plain_logprobs(plain.model, ANSWERS[index]) for index in share]).mean() for share in shares]
    plain.update(-sum(means) / len(means))
    plain.assert_equals(step)


def plain_dpo_loss(model, reference, pairs, beta):
    def gain(sequence):
        return plain_logprobs(model, sequence).sum() - plain_logprobs(reference, sequence).sum().detach()

    return -sum(logsigmoid(beta * (gain(chosen) - gain(rejected))) for chosen, rejected in pairs) / len(pairs)


@pytest.mark.parametrize("size", [1, 2])
def test_dpo_equals_the_plain_computation(actor, other_model, size):
    spec = step_spec(actor, {"name": "dpo", "beta": 0.3}, {"reference": other_model}, allocation=f"d{size}")
    step = run_ranks(size, train_step, spec, Batch.of(PAIRS, whole_groups=True))[-1]
    plain = Plain(actor)
    plain.update(plain_dpo_loss(plain.model, plain_model(other_model), PAIRS, 0.3))
    plain.assert_equals(step)


def test_dpo_starts_at_ln_2_on_a_model_with_dropout(tmp_path):
    folder = tiny_model(tmp_path, "gpt2", resid_pdrop=0.5, embd_pdrop=0.5, attn_pdrop=0.5)
    step = train_step(Ranks(), step_spec(folder, {"name": "dpo"}), Batch.of(PAIRS, whole_groups=True))
    assert step.metrics["loss"] == pytest.approx(math.log(2), abs=1e-6)


def test_the_reward_model_equals_the_plain_computation(scorer):
    step = train_step(Ranks(), step_spec(scorer, {"name": "rewardModel"}), Batch.of(PAIRS, whole_groups=True))
    plain = Plain(scorer, "score")
    scores = torch.stack([plain.model(torch.tensor([s.ids])).logits[0, 0] for pair in PAIRS for s in pair])
    margins = scores[::2] - scores[1::2]
    plain.update(-logsigmoid(margins).mean())
    plain.assert_equals(step)
    assert step.metrics["accuracy"] == pytest.approx((margins > 0).float().mean().item())


def test_online_dpo_pairs_the_best_with_the_worst_and_leaves_out_ties(actor, other_model):
    rollouts, batch = rollouts_of(actor)
    spec = step_spec(actor, {"name": "onlineDpo", "entropyCoefficient": 0.2}, {"reference": other_model})
    step = train_step(Ranks(), spec, batch)
    plain, pairs = Plain(actor), [(rollouts[a].tokens, rollouts[b].tokens) for a, b in [(3, 1), (4, 5), (12, 10)]]
    entropy = torch.cat([plain_entropies(plain.model, sequence) for pair in pairs for sequence in pair]).mean()
    plain.update(plain_dpo_loss(plain.model, plain_model(other_model), pairs, 0.1) - 0.2 * entropy)
    plain.assert_equals(step)
