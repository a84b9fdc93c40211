import asyncio
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from rljob_api.errors import UserError
from rljob_worker.generation.base import Request, Sampling
from rljob_worker.generation.builtin.decoder import Decoder
from rljob_worker.generation.builtin.generator import BuiltinGenerator
from rljob_worker.generation.builtin.model import GenerationModel
from rljob_worker.generation.builtin.sampler import draw
from rljob_worker.modeling.loading import load_config, named_weights
from tests.support.ranks import run_ranks
from tests.support.servers.running import listed
from tests.support.tiny import DENSE, completed, plain_logprobs, plain_model, shake, tiny_model, tiny_tokenizer

# Many stop tokens, so that sequences end at different times and rows get moved.
SAMPLING = Sampling(max_new_tokens=12, temperature=0.7, stop_token_ids=tuple(range(30)))
PROMPTS = [(40, 41, 42, 43, 44, 45, 46), (50,), (60, 61, 62), tuple(range(70, 90))]


def make_decoder(folder, cache_tokens=4096, group=None, prefill_tokens=16):
    model = GenerationModel(load_config(folder), torch.float32, torch.device("cpu"), group)
    decoder = Decoder(model, tiny_tokenizer(), cache_tokens, prefill_tokens)
    decoder.load_weights(named_weights(plain_model(folder)), 0)
    return decoder


def requests_for(prompt, sampling=SAMPLING, samples=4):
    return [Request(prompt, seed, sampling) for seed in range(samples)]


def generate(decoder, prompts=PROMPTS, sampling=SAMPLING):
    generator = BuiltinGenerator(decoder)

    async def run():
        return await asyncio.gather(*(generator.generate(requests_for(prompt, sampling)) for prompt in prompts))

    return [list(map(listed, group)) for group in asyncio.run(run())]


def token_ids(groups):
    return [[list(completion.token_ids) for completion in group] for group in groups]


def assert_logprobs_are_plain(folder, groups, temperature=0.7, tolerance=1e-4):
    plain = plain_model(folder)
    for prompt, group in zip(PROMPTS, groups, strict=True):
        for completion in group:
            expected = plain_logprobs(plain, completed(prompt, completion.token_ids), temperature)
            assert_close(torch.tensor(completion.logprobs), expected, atol=tolerance, rtol=0)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize("architecture", [*DENSE, "gemma2"])
def test_logprobs_equal_the_plain_models(tmp_path, architecture):
    shake(tiny_model(tmp_path, architecture, **{"mistral": {"sliding_window": 4}}.get(architecture, {})))
    groups = generate(make_decoder(tmp_path))
    assert {completion.finish for group in groups for completion in group} == {"stop", "length"}
    assert_logprobs_are_plain(tmp_path, groups)


def test_logprobs_come_before_top_p_and_top_k(folder):
    assert_logprobs_are_plain(folder, generate(make_decoder(folder), sampling=replace(SAMPLING, top_p=0.5, top_k=20)))


@pytest.mark.parametrize("cache_tokens", [1, 70, 200])
def test_samples_do_not_depend_on_what_else_is_running(folder, cache_tokens):
    together = generate(make_decoder(folder))
    assert token_ids(generate(make_decoder(folder, cache_tokens))) == token_ids(together)
    assert len({tuple(completion.token_ids) for completion in together[0]}) == 4


def test_a_groups_prompt_is_read_once(folder):
    decoder, seen = make_decoder(folder), []
    decoder._model.module.get_input_embeddings().register_forward_hook(lambda _, ids, __: seen.append(ids[0].numel()))
    generate(decoder, PROMPTS[3:])
    assert seen[0] == len(PROMPTS[3])
    assert max(seen[1:]) <= 4


def test_a_later_request_joins_running_ones(folder):
    decoder, endless = make_decoder(folder), Sampling(max_new_tokens=30)
    decoder.submit(0, requests_for(PROMPTS[0], endless))
    decoder.step()
    decoder.submit(1, requests_for(PROMPTS[3], replace(endless, max_new_tokens=25)))
    finished = {}
    while len(finished) < 2:
        finished |= decoder.step()
    assert list(finished) == [1, 0]
    assert token_ids([finished[0]]) == token_ids(generate(make_decoder(folder), PROMPTS[:1], endless))


def test_an_interrupted_request_goes_on_as_if_unbroken(folder):
    decoder, endless = make_decoder(folder), Sampling(max_new_tokens=9)
    decoder.submit(0, requests_for(PROMPTS[0], endless))
    for _ in range(4):
        decoder.step()
    partial = decoder.interrupt()[0]
    again = [Request(PROMPTS[0], seed, endless, tuple(part.token_ids)) for seed, part in enumerate(partial)]
    rest = asyncio.run(BuiltinGenerator(decoder).generate(again))

    assert [(part.finish, len(part.token_ids)) for part in partial] == [("interrupted", 4)] * 4
    joined = [list(part.token_ids + more.token_ids) for part, more in zip(partial, rest, strict=True)]
    assert [joined] == token_ids(generate(decoder, PROMPTS[:1], endless))


def test_after_new_weights_nothing_of_the_old_ones_is_left(folder, tmp_path):
    decoder = make_decoder(folder)
    generate(decoder)
    decoder.load_weights(named_weights(plain_model(tiny_model(tmp_path, seed=1))), 7)
    groups = generate(decoder)
    assert_logprobs_are_plain(tmp_path, groups)
    assert {version for group in groups for completion in group for version in completion.versions} == {7}


def test_every_weight_is_accounted_for(folder):
    decoder, weights = make_decoder(folder), list(named_weights(plain_model(folder)))
    with pytest.raises(ValueError, match=r"lack model\.embed_tokens\.weight"):
        decoder.load_weights(weights[1:], 1)
    with pytest.raises(ValueError, match="no weight stray"):
        decoder.load_weights([*weights, ("stray", torch.ones(1))], 1)


def test_a_stop_string_ends_a_completion_with_the_token_that_completes_it(folder):
    decoder, tokenizer, endless = make_decoder(folder), tiny_tokenizer(), Sampling(max_new_tokens=60)
    whole = generate(decoder, PROMPTS[:1], endless)[0][0].token_ids
    end = next(end for end in range(5, 60) if tokenizer.decode(whole[end - 2 : end]).isascii())
    stopped = generate(decoder, PROMPTS[:1], replace(endless, stop=(tokenizer.decode(whole[end - 2 : end]),)))[0][0]
    assert (stopped.token_ids, stopped.finish) == (whole[:end], "stop")


@pytest.mark.parametrize("prompt", [(), (9999,), (40,) * 512])
def test_a_request_that_cannot_run_is_refused_and_harms_no_other(folder, prompt):
    decoder = make_decoder(folder)
    with pytest.raises(ValueError, match="a request"):
        generate(decoder, [prompt])
    assert_logprobs_are_plain(folder, generate(decoder))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0.1, 0.4, 0, 0.2, 0.3]),
        ({"temperature": 0.5}, [1 / 30, 16 / 30, 0, 4 / 30, 9 / 30]),
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
        ({"top_k": 3}, [0, 4 / 9, 0, 2 / 9, 3 / 9]),
        ({"top_p": 0.6}, [0, 4 / 7, 0, 0, 3 / 7]),
        ({"top_k": 2, "top_p": 0.5}, [0, 1, 0, 0, 0]),
    ],
)
def test_tokens_follow_their_distribution(settings, expected):
    logits = torch.tensor([0.1, 0.4, 0, 0.2, 0.3]).log().expand(10_000, -1)
    tokens, _ = draw(logits, Sampling(1, **settings), [(seed, 0) for seed in range(10_000)])
    shares = torch.bincount(tokens, minlength=5) / 10_000
    assert_close(shares, torch.tensor(expected, dtype=torch.float), atol=0.015, rtol=0)
    assert (shares == 0).tolist() == [share == 0 for share in expected]


@pytest.mark.parametrize("top_p", [1, 0.9, 0.05])
def test_the_nucleus_of_a_large_vocabulary_is_the_sorted_ones(top_p):
    probabilities = (torch.randn(1000, generator=torch.Generator().manual_seed(0)) * 1.5).softmax(0)
    likeliest, order = probabilities.sort(descending=True)
    expected = probabilities.index_fill(0, order[likeliest.cumsum(0) - likeliest >= top_p], 0)
    tokens, _ = draw(probabilities.log().expand(4000, -1), Sampling(1, top_p=top_p), [(n, 3) for n in range(4000)])
    shares = torch.bincount(tokens, minlength=1000) / 4000
    assert not shares[expected == 0].any()
    for ordering in (order, torch.arange(1000)):
        assert_close(shares[ordering].cumsum(0), (expected / expected.sum())[ordering].cumsum(0), atol=0.03, rtol=0)


def test_a_groups_prompt_is_stored_once(folder):
    decoder = make_decoder(folder, cache_tokens=400)  # room for one sample, were the prompt stored for each
    decoder.submit(0, requests_for((40,) * 300, Sampling(max_new_tokens=10), samples=8))
    assert [len(decoder.step()) for _ in range(10)] == [0] * 9 + [1]
    assert decoder._runner._cache.slots <= 401


@pytest.mark.parametrize("window", [None, 5, 40])
def test_sequences_over_several_pages_equal_the_plain_ones(tmp_path, window):
    decoder = make_decoder(tiny_model(tmp_path, "mistral", sliding_window=window), cache_tokens=2048)  # pages of 8
    assert_logprobs_are_plain(tmp_path, generate(decoder, sampling=replace(SAMPLING, max_new_tokens=35)))


@pytest.mark.parametrize("architecture", ["qwen2", "qwen3", "olmo2", "gpt_neox"])
def test_two_tensor_parallel_ranks_sample_what_one_device_does(tmp_path, architecture):
    shake(tiny_model(tmp_path, architecture, tied=False))
    first, second = run_ranks(2, lambda ranks: generate(make_decoder(tmp_path, group=ranks.control)))
    assert first == second
    assert token_ids(first) == token_ids(generate(make_decoder(tmp_path)))
    assert_logprobs_are_plain(tmp_path, first)


def test_a_tensor_group_that_does_not_divide_the_heads_is_refused(folder):
    def attempt(ranks):
        with pytest.raises(UserError) as refusal:
            make_decoder(folder, group=ranks.control)
        return str(refusal.value)

    assert "m3 must divide the model's 2 key-value heads" in run_ranks(3, attempt)[0]
