"""The packed, chunked fast path against transformers' own forward, one sequence at a time."""

import pytest
import torch
from torch.testing import assert_close

from rljob_worker.core.batch import Batch
from rljob_worker.core.records import Tokens
from rljob_worker.modeling import head
from rljob_worker.modeling.outputs import Wants
from rljob_worker.modeling.packing import pack, pad
from tests.modeling.networks import network_of
from tests.support.tiny import VOCABULARY, completed, plain_logprobs, plain_model, random_groups, tiny_model

GROUPS = [
    *random_groups([(7, 5, 1, 9), (1, 4), (4, 3, 0)]),
    [Tokens([9, 10, 11, 12, 13, 14], [False, True, False, False, True, False])],  # several turns
    [completed([20, 21], [22, 23, 24]), completed([20, 21], [22, 23, 25]), completed([20, 21], [22, 23, 25])],
    [completed([30], [31]), completed([32, 33], [34])],  # nothing in common
    [completed([20, 21, 22], [23, 26])],  # starts like another group
]
SEQUENCES = [sequence for group in GROUPS for sequence in group]


def run(folder, kind="language", groups=GROUPS, temperature=1.0, **wants):
    network = network_of(folder, kind, temperature)
    return network, network((pack if network.packs else pad)(Batch.of(groups), kind), Wants(**wants))


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def test_padded_logprobs_and_gradients_equal_the_plain_ones(tmp_path):
    folder = tiny_model(tmp_path, "gemma2")
    plain = plain_model(folder)
    expected = torch.cat([plain_logprobs(plain, sequence, 0.7) for sequence in SEQUENCES])
    network, outputs = run(folder, temperature=0.7)
    weights = torch.linspace(-1, 2, len(expected))
    (expected * weights).sum().backward()
    (outputs.logprobs * weights).sum().backward()

    assert not network.packs
    assert_close(outputs.logprobs, expected, atol=1e-5, rtol=1e-5)
    assert_close(gradients(network.model), gradients(plain), atol=1e-4, rtol=1e-4)


def test_entropy_and_logit_range_over_several_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(head, "CHUNK_LOGITS", 4 * VOCABULARY)
    plain = plain_model(tiny_model(tmp_path))
    logits = torch.cat(
        [plain(torch.tensor([s.ids])).logits[0, :-1][torch.tensor(s.loss_mask[1:], dtype=bool)] for s in SEQUENCES]
    )
    entropies = torch.distributions.Categorical(logits=logits / 1.3).entropy()
    logprobs = torch.cat([plain_logprobs(plain, sequence, 1.3) for sequence in SEQUENCES])
    network, outputs = run(tmp_path, temperature=1.3, entropy=True, logit_range=True)
    (entropies.square().sum() - logprobs.sum()).backward()
    (outputs.entropies.square().sum() - outputs.logprobs.sum()).backward()

    assert_close(outputs.entropies, entropies)
    assert_close((outputs.min_logits, outputs.max_logits), tuple(logits.detach().aminmax(dim=-1)))
    assert_close(gradients(network.model), gradients(plain), atol=1e-4, rtol=1e-4)


def test_a_shared_prompt_is_computed_once_and_nothing_is_padded():
    inputs = pack(Batch.of(random_groups([(20, 5, 6, 7), (3, 2)])), "language")
    assert inputs.tokens.shape == (1, 20 + 4 + 5 + 6 + 3 + 1)  # a sequence's last token predicts nothing


def test_what_different_prompts_start_with_is_computed_once():
    groups = [[completed([7, 8, 9, own], [5, 6])] for own in (20, 30, 40)]
    assert pack(Batch.of(groups), "language").tokens.shape == (1, 3 + 3 * 2)


def test_a_neighbour_changes_nothing(tmp_path):
    tiny_model(tmp_path)
    watched = completed([9, 10, 11], [12, 13, 14])
    first, second = (
        run(tmp_path, groups=[[completed([n, n], [n])], [completed([9, 10, 11], [n, n, n]), watched]])[1].logprobs[-3:]
        for n in (40, 50)
    )
    assert torch.equal(first, second)


def test_a_micro_batch_without_loss_tokens_has_zero_gradients(tmp_path):
    network, outputs = run(tiny_model(tmp_path), groups=random_groups([(3, 0)]))
    outputs.logprobs.sum().backward()
    assert all(gradient is not None and not gradient.any() for gradient in gradients(network.model).values())


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gemma2", "distilbert"])
def test_scores_equal_the_classifiers_own(tmp_path, architecture):
    plain = plain_model(tiny_model(tmp_path, architecture, head="score"), "score")
    expected = torch.cat([plain(torch.tensor([sequence.ids])).logits for sequence in SEQUENCES])
    assert_close(run(tmp_path, "score")[1].scores, expected, atol=1e-5, rtol=1e-5)


def test_a_value_is_the_score_of_what_comes_before_its_token(tmp_path):
    plain = plain_model(tiny_model(tmp_path, head="value"), "value")
    prefixes = [s.ids[:end] for s in SEQUENCES for end, has_loss in enumerate(s.loss_mask) if has_loss]
    expected = torch.cat([plain(torch.tensor([prefix])).logits[0] for prefix in prefixes])
    assert_close(run(tmp_path, "value")[1].values, expected, atol=1e-5, rtol=1e-5)
