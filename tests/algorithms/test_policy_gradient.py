"""GRPO's and PPO's losses and gradients against plain computations, one unpacked sequence at a time."""

import statistics

import pytest
import torch

from rljob_worker.runtime.ranks import Ranks
from tests.algorithms.steps import MAX_NEW_TOKENS, Plain, plain_entropies, rollouts_of, step_spec, train_step
from tests.support.ranks import run_ranks
from tests.support.tiny import VOCABULARY, plain_logprobs, plain_model


def plain_kl(estimator, logprobs, reference):
    difference = logprobs - reference
    return {"k1": difference, "k2": difference**2 / 2, "k3": torch.exp(-difference) + difference - 1}[estimator]


def frozen_logprobs(folder, rollouts):
    model = plain_model(folder)
    return [plain_logprobs(model, rollout.tokens).detach() for rollout in rollouts]


def kl_penalties(settings, old, reference):
    weight = settings.get("klCoefficient", 0) * (settings.get("klPlacement") == "reward")
    return [weight * plain_kl(settings.get("klEstimator", "k1"), *pair) for pair in zip(old, reference, strict=True)]


def grpo_advantages(settings, rollouts, penalties):
    rewards = [rollout.reward - penalty.sum().item() for rollout, penalty in zip(rollouts, penalties, strict=True)]
    advantages = []
    for rollout in rollouts:
        group = [rewards[other.index] for other in rollouts if other.group == rollout.group]
        others = [rewards[other.index] for other in rollouts if other.group == rollout.group and other is not rollout]
        baseline = statistics.mean(others if settings.get("baseline") == "leaveOneOut" else group)
        scales = {"group": statistics.stdev(group) + 1e-4, "batch": statistics.stdev(rewards) + 1e-4, "none": 1}
        advantages.append((rewards[rollout.index] - baseline) / scales[settings.get("advantageScale", "group")])
    return advantages


def plain_policy_loss(settings, model, rollouts, advantages, old, reference):
    losses, low = [], settings.get("clipLow", 0.2)
    for rollout in rollouts:
        index, logprobs = rollout.index, plain_logprobs(model, rollout.tokens)
        log_ratio = logprobs - old[index]
        ratio = (log_ratio.mean() if settings.get("ratioLevel") == "sequence" else log_ratio).exp()
        clipped = ratio.clamp(1 - low, 1 + settings.get("clipHigh", low))
        importance = (old[index] - rollout.sampled).exp().clamp(max=settings.get("importanceWeightCap", 5))
        loss = -importance * torch.minimum(ratio * advantages[index], clipped * advantages[index])
        if settings.get("policyLoss") == "cispo":
            bounded = ratio.clamp(1 - settings.get("clipLow", 1), 1 + settings.get("clipHigh", 4))
            loss = -importance * bounded.detach() * advantages[index] * logprobs
        if settings.get("klPlacement", "loss") == "loss":
            kl = plain_kl(settings.get("klEstimator", "k3"), logprobs, reference[index])
            loss = loss + settings.get("klCoefficient", 0) * kl
        losses.append(loss - settings.get("entropyCoefficient", 0) * plain_entropies(model, rollout.tokens))
    return {
        "token": torch.cat(losses).mean(),
        "sequence": sum(loss.mean() for loss in losses) / len(losses),
        "constant": torch.cat(losses).sum() / (len(losses) * MAX_NEW_TOKENS),
    }[settings.get("lossAveraging", "token")]


def plain_grpo(settings, actor, other_model, rollouts, mini_batches=None):
    old, reference = frozen_logprobs(actor, rollouts), frozen_logprobs(other_model, rollouts)
    advantages = grpo_advantages(settings, rollouts, kl_penalties(settings, old, reference))
    kept = [rollout for rollout in rollouts if not (settings.get("maskTruncated") and rollout.truncated)]
    plain = Plain(actor)
    for part in mini_batches or [kept] * settings.get("updateEpochs", 1):
        plain.update(plain_policy_loss(settings, plain.model, part, advantages, old, reference))
    return plain


def grpo_spec(actor, other_model, settings, **fields):
    models = {"reference": other_model} if settings.get("klCoefficient") else {}
    return step_spec(actor, {"name": "grpo", **settings}, models, **fields)


GRPO = {
    "defaults": {},
    "kl in the loss": {"klCoefficient": 0.1},
    "kl in the reward": {"klCoefficient": 0.1, "klPlacement": "reward"},
    "k2 and entropy": {"klCoefficient": 0.1, "klEstimator": "k2", "entropyCoefficient": 0.3},
    "dapo": {"clipHigh": 0.28, "maskTruncated": True, "updateEpochs": 2},
    "dr grpo": {"advantageScale": "none", "lossAveraging": "constant"},
    "rloo": {"baseline": "leaveOneOut", "advantageScale": "none", "lossAveraging": "constant"},
    "gspo": {"ratioLevel": "sequence", "lossAveraging": "sequence", "clipLow": 0.5, "updateEpochs": 2},
    "cispo": {"policyLoss": "cispo", "clipHigh": 0.1, "updateEpochs": 2},
    "cispo on both sides": {"policyLoss": "cispo", "clipLow": 0.1, "updateEpochs": 2},
    "batch scale": {"advantageScale": "batch"},
}


@pytest.mark.parametrize("settings", GRPO.values(), ids=GRPO)
def test_grpo_equals_the_plain_computation(actor, other_model, settings):
    rollouts, batch = rollouts_of(actor)
    step = train_step(Ranks(), grpo_spec(actor, other_model, settings), batch)
    plain_grpo(settings, actor, other_model, rollouts).assert_equals(step)
    assert (step.metrics["clipped_share"] > 0) == ("updateEpochs" in settings)
    assert step.metrics["logprob_mismatch_max"] < 1e-4


def train_each(ranks, specs, batch):
    return [train_step(ranks, spec, batch) for spec in specs]


def test_grpo_on_two_ranks_equals_the_plain_computation(actor, other_model):
    rollouts, batch = rollouts_of(actor)
    cases = [GRPO[name] for name in ("defaults", "kl in the loss", "kl in the reward", "gspo")]
    specs = [grpo_spec(actor, other_model, settings, allocation="d2") for settings in cases]
    for settings, *steps in zip(cases, *run_ranks(2, train_each, specs, batch), strict=True):
        plain = plain_grpo(settings, actor, other_model, rollouts)
        for step in steps:
            plain.assert_equals(step)


@pytest.mark.parametrize("tokens", [1, 10_000])
def test_the_gradient_is_the_same_for_every_micro_batch_size(actor, other_model, tokens):
    rollouts, batch = rollouts_of(actor)
    step = train_step(Ranks(), grpo_spec(actor, other_model, {}, maxTokensPerMicroBatch=tokens), batch)
    plain_grpo({}, actor, other_model, rollouts).assert_equals(step)


@pytest.mark.parametrize("settings", [{}, {"updateEpochs": 2}, GRPO["kl in the reward"]], ids=str)
def test_stale_tokens_are_weighted_with_a_cap_and_clipped_against_the_old_policy(actor, other_model, settings):
    settings = settings | {"importanceWeightCap": 1.5}
    rollouts, batch = rollouts_of(actor, stale=True)
    step = train_step(Ranks(), grpo_spec(actor, other_model, settings), batch)
    plain_grpo(settings, actor, other_model, rollouts).assert_equals(step)
    assert 0 < step.metrics["importance_capped_share"] < 0.5
    assert step.metrics["logprob_mismatch"] > 0.1


@pytest.mark.parametrize("correction", ["stale", "always"])
def test_the_generators_gap_is_corrected_at_no_staleness_only_if_asked(actor, other_model, correction):
    settings = {"importanceCorrection": correction, "importanceWeightCap": 1.5}
    rollouts, batch = rollouts_of(actor, stale=True)
    fresh = batch.with_per_token(staleness=torch.zeros_like(batch.per_token["staleness"]))
    step = train_step(Ranks(), grpo_spec(actor, other_model, settings), fresh)
    plain_grpo(
        settings, actor, other_model, rollouts if correction == "always" else rollouts_of(actor)[0]
    ).assert_equals(step)


def test_mfu_is_the_models_arithmetic_over_the_time_and_the_devices_rate(actor, other_model, monkeypatch):
    monkeypatch.setattr("rljob_worker.training.trainer.peak_operations", lambda device: 1e9)
    _, batch = rollouts_of(actor, shapes=[(4, 3, 6)], rewards=[[0.0, 1.0]])
    metrics = train_step(Ranks(), grpo_spec(actor, other_model, {}), batch).metrics
    in_layers = sum(weight.numel() for weight in plain_model(actor).model.layers.parameters() if weight.dim() == 2)
    positions = [*range(6), *range(4, 9)]  # the prompt once, and no sequence's last token
    attention = 2 * sum(position + 1 for position in positions) * 2 * 32  # two layers, scores and values, 32 wide
    multiplications = len(positions) * in_layers + attention + 9 * VOCABULARY * 32
    assert metrics["mfu"] * metrics["time/actor_train"] * 1e9 == pytest.approx(6 * multiplications, rel=0.05)


def test_each_mini_batch_is_an_update_with_its_own_denominator(actor, other_model):
    settings = {"miniBatches": 3, "updateEpochs": 2, "klCoefficient": 0.1}
    rollouts, batch = rollouts_of(actor)
    step = train_step(Ranks(), grpo_spec(actor, other_model, settings), batch)
    parts = [update.per_sequence["index"].tolist() for update in step.updates]
    assert [len(part) for part in parts] == [5, 4, 4] * 2
    assert sorted(sum(parts[:3], [])) == sorted(sum(parts[3:], [])) == list(range(13))  # noqa: RUF017
    assert parts[:3] != parts[3:]
    plain_grpo(settings, actor, other_model, rollouts, [[rollouts[i] for i in p] for p in parts]).assert_equals(step)


@pytest.mark.parametrize("stale", [False, True])
def test_one_update_makes_no_other_forward_pass_and_leaves_out_groups_without_advantage(actor, other_model, stale):
    step = train_step(Ranks(), grpo_spec(actor, other_model, {}), rollouts_of(actor, stale)[1])
    assert "time/actor_inf" not in step.metrics
    assert step.updates[0].groups.unique().tolist() == [0, 1, 3]


@pytest.mark.parametrize("settings", [{}, {"advantageScale": "batch"}, {"baseline": "leaveOneOut"}], ids=str)
def test_equal_rewards_and_a_group_of_one_have_an_advantage_of_exactly_zero(actor, other_model, settings):
    _, batch = rollouts_of(actor, shapes=[(3, *[2] * 8), (3, 2), (2, *[1] * 7)], rewards=[[0.35] * 8, [5.0], [0.1] * 7])
    step = train_step(Ranks(), grpo_spec(actor, other_model, settings), batch)
    assert (step.metrics["advantage_size"], step.metrics["updates"], step.metrics["skipped_steps"]) == (0, 0, 1)


def plain_values(model, sequence):
    hidden = model.model(torch.tensor([sequence.ids])).last_hidden_state[0, :-1]
    return model.score(hidden)[torch.tensor(sequence.loss_mask[1:]), 0]


def plain_gae(rewards, values, gamma, gae_lambda):
    deltas = [
        reward + gamma * after - now for reward, now, after in zip(rewards, values, [*values[1:], 0], strict=True)
    ]
    return torch.tensor(
        [sum((gamma * gae_lambda) ** k * delta for k, delta in enumerate(deltas[t:])) for t in range(len(deltas))]
    )


def plain_ppo(settings, actor, other_model, scorer, rollouts):
    settings = {"klPlacement": "reward"} | settings
    policy, critic = Plain(actor), Plain(scorer, "score")
    old, reference = frozen_logprobs(actor, rollouts), frozen_logprobs(other_model, rollouts)
    old_values = [plain_values(critic.model, rollout.tokens).detach() for rollout in rollouts]
    scores = torch.tensor([rollout.reward for rollout in rollouts])
    if settings.get("normalizeRewards"):
        scores = (scores - scores.mean()) / (scores.std() + 1e-4)
    advantages = []
    for score, penalties, values in zip(scores, kl_penalties(settings, old, reference), old_values, strict=True):
        rewards = (-penalties).tolist()
        rewards[-1] += score.item()
        advantages.append(
            plain_gae(rewards, values.tolist(), settings.get("gamma", 1), settings.get("gaeLambda", 0.95))
        )
    returns = torch.cat(advantages) + torch.cat(old_values)
    if settings.get("normalizeAdvantages", True):
        everything = torch.cat(advantages)
        advantages = [(each - everything.mean()) / (everything.std() + 1e-4) for each in advantages]
    for _ in range(settings.get("updateEpochs", 1)):
        values = torch.cat([plain_values(critic.model, rollout.tokens) for rollout in rollouts])
        reach = settings.get("valueClip", 0.2)
        clipped = torch.cat(old_values) + (values - torch.cat(old_values)).clamp(-reach, reach)
        critic.update(torch.maximum((values - returns) ** 2, (clipped - returns) ** 2).mean() / 2)
        policy.update(plain_policy_loss(settings, policy.model, rollouts, advantages, old, reference))
    return policy, critic


@pytest.mark.parametrize(
    ("settings", "size"),
    [
        ({}, 1),
        ({"gamma": 0.9, "gaeLambda": 0.7, "normalizeRewards": True, "normalizeAdvantages": False}, 1),
        ({"klPlacement": "loss"}, 1),
        ({"updateEpochs": 2}, 2),
        ({"updateEpochs": 2, "valueClip": 0.01}, 1),
    ],
    ids=str,
)
def test_ppo_equals_the_plain_computation(actor, other_model, scorer, settings, size):
    settings = settings | {"klCoefficient": 0.1}
    rollouts, batch = rollouts_of(actor)
    models = {"reference": other_model, "critic": scorer}
    spec = step_spec(actor, {"name": "ppo", **settings}, models, allocation=f"d{size}")
    step = run_ranks(size, train_step, spec, batch)[-1]
    policy, critic = plain_ppo(settings, actor, other_model, scorer, rollouts)
    policy.assert_equals(step)
    critic.assert_equals(step, "critic")
    assert (step.metrics["critic/clipped_share"] > 0) == ("updateEpochs" in settings)
