"""With two encodings of positions, a token's probability is transformers' own for its prefix alone."""

import pytest
import torch
from torch.testing import assert_close

from rljob_worker.core.batch import Batch
from rljob_worker.generation.base import Sampling
from rljob_worker.runtime.ranks import Ranks
from tests.engines.cases import TEMPERATURE, Case
from tests.generation.test_builtin import PROMPTS, generate, make_decoder
from tests.generation.test_prefixes import play_all
from tests.support.tiny import completed, plain_model, random_groups, tiny_model

SWITCH = 9


@pytest.fixture(scope="module", params=["phi3", "llama"])
def folder(request, tmp_path_factory):
    factors = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "original_max_position_embeddings": SWITCH}
    rope = {"rope_type": "longrope", "rope_theta": 100.0, **factors}
    settings = {"rope_parameters": rope, "original_max_position_embeddings": SWITCH}
    return tiny_model(tmp_path_factory.mktemp("model"), request.param, **settings)


@torch.no_grad()
def by_prefix(folder, sequences, temperature=TEMPERATURE):
    model = plain_model(folder)
    return torch.stack(
        [
            (model(torch.tensor([sequence.ids[:end]])).logits[0, -1] / temperature).log_softmax(-1)[sequence.ids[end]]
            for sequence in sequences
            for end, has_loss in enumerate(sequence.loss_mask)
            if has_loss
        ]
    )


@pytest.mark.parametrize("budget", [1, 1000])
def test_the_trainers_do_not_depend_on_the_micro_batch(folder, budget):
    groups = random_groups([(3, 2, 7, 8, 12), (SWITCH, 1, 3), (12, 4), (14, 0)])
    actual = Case().engine(Ranks(), folder, max_tokens=budget).forward(Batch.of(groups)).logprobs
    assert_close(actual, by_prefix(folder, [sequence for group in groups for sequence in group]), atol=1e-5, rtol=0)


def test_the_generators_are_the_same(folder):
    groups = generate(make_decoder(folder), PROMPTS[:1], Sampling(6, TEMPERATURE))
    actual = torch.tensor([logprob for completion in groups[0] for logprob in completion.logprobs])
    assert_close(actual, by_prefix(folder, [completed(PROMPTS[0], c.token_ids) for c in groups[0]]), atol=1e-5, rtol=0)


def test_a_prefix_that_was_kept_before_the_switch_is_read_again(folder):
    turns = play_all(make_decoder(folder), [[40], [41, 42], [43, 44, 45, 46], [47] * 5], turns=3)
    actual = torch.tensor([logprob for _, completion in turns for logprob in completion.logprobs])
    expected = by_prefix(folder, [completed(prompt, completion.token_ids) for prompt, completion in turns], 1)
    assert_close(actual, expected, atol=1e-5, rtol=0)
