"""Replay, the experts' metrics and the balancing loss, against plain computations on transformers' own model."""

import asyncio
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from rljob_worker.core.batch import Batch
from rljob_worker.generation.base import Request, Sampling
from rljob_worker.generation.builtin.generator import BuiltinGenerator
from rljob_worker.modeling.loading import named_weights
from rljob_worker.runtime.ranks import Ranks
from tests.engines.cases import TEMPERATURE, Case, weights_of
from tests.generation.test_builtin import make_decoder
from tests.modeling.architectures import WITH_EXPERTS, model_of
from tests.support.ranks import run_ranks
from tests.support.tiny import plain_logprobs, plain_model, random_groups, tiny_model

slow = pytest.mark.slow
GROUPS = random_groups([(6, 5, 2, 9), (3, 7)])
SEQUENCES = [sequence for group in GROUPS for sequence in group]
# How each router turns the chosen experts' logits into their weights.
GATES = {
    "qwen3_moe": lambda chosen: chosen.softmax(-1),
    "gpt_oss": lambda chosen: chosen.softmax(-1),
    "granitemoe": lambda chosen: chosen.softmax(-1),
    "deepseek_v3": lambda chosen: 2.5 * chosen.sigmoid() / chosen.sigmoid().sum(-1, keepdim=True),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: model_of(tmp_path_factory.mktemp(name), name) for name in WITH_EXPERTS}


def routers_of(model):
    return [module for module in model.modules() if type(module).__name__.lower().endswith("router")]


def watched(model, ids):
    """[tokens, layers, experts] logits and [tokens, layers, choices] experts."""
    seen = []
    hooks = [router.register_forward_hook(lambda _, __, outputs: seen.append(outputs)) for router in routers_of(model)]
    model(torch.tensor([ids]))
    for hook in hooks:
        hook.remove()
    return torch.stack([each[0] for each in seen], 1), torch.stack([each[2] for each in seen], 1)


def gradient_step(folder, batch, loss, max_tokens, **settings):
    """The result, and the gradient, which is AdamW's first running mean when that does not decay."""
    optimizer = {"optimizer": {"beta1": 0.0, "maxGradNorm": 0}}
    engine = Case(settings=optimizer | settings).engine(Ranks(), folder, max_tokens=max_tokens)
    result = engine.train_batch(batch, loss, 0.0)
    means = {key.removeprefix("exp_avg."): mean for key, mean in engine.state().items() if key.startswith("exp_avg.")}
    return result, means


def assert_gradients(actual, plain):
    expected = {name: torch.zeros_like(w) if w.grad is None else w.grad for name, w in plain.named_parameters()}
    assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("architecture", GATES)
@pytest.mark.parametrize("recompute", [False, True])
def test_replay_dictates_the_choice_and_the_gate_keeps_its_gradient(folders, architecture, recompute):
    plain = plain_model(folders[architecture])
    routers, count = routers_of(plain), len(routers_of(plain)[0].weight)
    dictated, logprobs, differing = [], [], {}
    for sequence in SEQUENCES:
        # By token and layer, so that a shared prefix has one routing. Every third position is left to the router.
        ids = torch.tensor(sequence.ids)
        experts = (ids[:, None, None] + torch.arange(len(routers))[:, None] + torch.tensor([0, 1])) % count
        experts[2::3] = -1
        dictated.append(experts)

        def overrule(router, _, outputs, experts=experts, ids=sequence.ids):
            logits, _, own = outputs
            given = experts[:, routers.index(router)]
            for end in (given[:-1, 0] >= 0).nonzero()[:, 0].tolist():
                differing[router, tuple(ids[: end + 1])] = set(given[end].tolist()) != set(own[end].tolist())
            chosen = torch.where(given < 0, own, given)
            return logits, GATES[architecture](logits.gather(1, chosen)), chosen

        hooks = [router.register_forward_hook(overrule) for router in routers]
        logprobs.append(plain_logprobs(plain, sequence, TEMPERATURE))
        for hook in hooks:
            hook.remove()
    torch.cat(logprobs).sum().backward()

    batch = replace(Batch.of(GROUPS), experts=torch.cat(dictated).flatten(1).short())
    result, gradients = gradient_step(
        folders[architecture], batch, lambda _, outputs: outputs.logprobs.sum(), 100, activationCheckpointing=recompute
    )
    assert_close(result.outputs.logprobs, torch.cat(logprobs), atol=2e-5, rtol=1e-5)
    assert_gradients(gradients, plain)
    assert all(router.weight.grad.abs().max() > 1e-3 for router in routers)
    assert result.metrics["experts/disagreement"] == pytest.approx(sum(differing.values()) / len(differing))


@pytest.mark.parametrize("architecture", ["qwen3_moe", "deepseek_v3"])
@pytest.mark.parametrize(("max_tokens", "recompute"), [(1, True), (100, False)])
def test_the_balancing_loss_is_each_sequences_however_they_are_packed(folders, architecture, max_tokens, recompute):
    plain, total = plain_model(folders[architecture]), 0
    for sequence in SEQUENCES:
        logits, chosen = (each[:-1][torch.tensor(sequence.loss_mask[1:])] for each in watched(plain, sequence.ids))
        experts = logits.shape[-1]
        shares = torch.nn.functional.one_hot(chosen, experts).float().mean((0, 2))
        total = total + len(logits) * experts * (shares * logits.softmax(-1).mean(0)).sum(-1).mean()
    expected = total / sum(sum(sequence.loss_mask) for sequence in SEQUENCES)
    (3 * expected).backward()

    settings = {"balancingCoefficient": 3, "activationCheckpointing": recompute}
    result, gradients = gradient_step(
        folders[architecture], Batch.of(GROUPS), lambda _, outputs: 0 * outputs.logprobs.sum(), max_tokens, **settings
    )
    assert result.metrics["experts/balancing_loss"] == pytest.approx(expected.item(), rel=1e-5)
    assert_gradients(gradients, plain)


def balanced_step(ranks, allocation, folder):
    engine = Case("fsdp", allocation, settings={"balancingCoefficient": 3}).engine(ranks, folder, max_tokens=12)
    result = engine.train_batch(Batch.of(GROUPS), lambda _, outputs: 0 * outputs.logprobs.sum(), 1e-2)
    return result.metrics["experts/balancing_loss"], result.grad_norm, weights_of(engine)


@pytest.mark.parametrize("allocation", ["d2e2", pytest.param("d2", marks=slow), pytest.param("m2", marks=slow)])
def test_every_layer_is_evened_out_on_several_ranks_too(folders, allocation):
    actual, _ = run_ranks(2, balanced_step, allocation, folders["qwen3_moe"])
    assert_close(actual, balanced_step(Ranks(), "d1", folders["qwen3_moe"]), atol=1e-5, rtol=1e-4)


def test_the_load_is_that_of_the_tokens_computed(folders, tmp_path):
    groups = random_groups([(2, 2), (3, 1)])
    plain = plain_model(folders["qwen3_moe"])
    chosen = torch.cat([watched(plain, sequence.ids[:-1])[1] for (sequence,) in groups])
    loads = torch.nn.functional.one_hot(chosen, 12).sum((0, 2)).float()

    def metrics(folder):
        return gradient_step(folder, Batch.of(groups), lambda _, outputs: outputs.logprobs.sum(), 3)[0].metrics

    busiest, unused = float(loads.amax(1).mean() / loads.mean()), float((loads == 0).float().mean())
    assert metrics(folders["qwen3_moe"]) == pytest.approx({"experts/max_load": busiest, "experts/unused": unused})
    assert metrics(tiny_model(tmp_path)) == {}


def assert_chosen(plain, prompt, completion, first=0):
    expected = watched(plain, [*prompt, *completion.token_ids][:-1])[1][first:]
    actual = torch.tensor(completion.experts).view(expected.shape)
    assert torch.equal(actual.sort().values, expected.sort().values)


@pytest.mark.parametrize("architecture", WITH_EXPERTS)
def test_the_generator_tells_its_experts_also_from_kept_prefixes(folders, architecture):
    plain, generator = plain_model(folders[architecture]), BuiltinGenerator(make_decoder(folders[architecture]))
    prompt = list(range(40, 61))
    group = asyncio.run(generator.generate([Request(prompt, n, Sampling(3 + n), experts_from=0) for n in range(3)]))
    for completion in group:
        assert_chosen(plain, prompt, completion)
    for first in (0, 5, 0):
        (turn,) = asyncio.run(generator.generate([Request(prompt, 0, Sampling(4), keep=True, experts_from=first)]))
        assert_chosen(plain, prompt, turn, first)
        prompt = [*prompt, *turn.token_ids, 7, 8]
    assert not asyncio.run(generator.generate([Request(prompt, 0, Sampling(2))]))[0].experts


def test_after_new_weights_each_token_keeps_the_experts_that_it_was_sampled_with(folders):
    old, new, prompt = plain_model(folders["qwen3_moe"]), plain_model(folders["qwen3_moe"]), [40, 41, 42]
    for router in routers_of(new):
        router.weight.data.neg_()
    decoder = make_decoder(folders["qwen3_moe"])
    decoder.submit(0, [Request(prompt, 0, Sampling(6), experts_from=0)])
    decoder.step(), decoder.step()
    decoder.load_weights(named_weights(new), 1)
    while not (done := decoder.step()):
        pass
    ids = [*prompt, *done[0][0].token_ids][:-1]
    expected = torch.cat([watched(old, ids)[1][:4], watched(new, ids)[1][4:]])
    assert torch.equal(torch.tensor(done[0][0].experts).view(expected.shape), expected)


def test_a_dense_generator_refuses_to_tell(tmp_path):
    with pytest.raises(ValueError, match="which experts"):
        make_decoder(tiny_model(tmp_path)).submit(0, [Request([9], 0, Sampling(1), experts_from=0)])
