"""What the built-in generator keeps between an episode's turns, against transformers' own forward pass."""

import asyncio
import random

import pytest
import torch
from torch.testing import assert_close

from rljob_worker.generation.base import Request, Sampling
from rljob_worker.generation.builtin.generator import BuiltinGenerator
from rljob_worker.generation.builtin.lockstep import Leader, follow
from rljob_worker.modeling.loading import named_weights
from tests.generation.test_builtin import make_decoder
from tests.support.ranks import run_ranks
from tests.support.tiny import DENSE, VOCABULARY, completed, plain_logprobs, plain_model, shake, tiny_model

SAMPLING = Sampling(max_new_tokens=5)


def tokens(count, seed):
    return random.Random(seed).choices(range(VOCABULARY), k=count)


async def play(generator, prompt, seed, turns, pause=0):
    """Each turn's prompt and completion. Before each it lets the generator take up to `pause` steps."""
    played, chance = [], random.Random(seed)
    for _ in range(turns):
        for _ in range(chance.randint(0, pause)):
            await asyncio.sleep(0)
        (completion,) = await generator.generate([Request(prompt, seed, SAMPLING, keep=True)])
        played.append((prompt, completion))
        prompt = [*prompt, *completion.token_ids, *tokens(chance.randint(0, 9), chance.random())]
    return played


def play_all(decoder, prompts, turns, pause=0):
    async def run():
        generator = BuiltinGenerator(decoder)
        return await asyncio.gather(*(play(generator, each, seed, turns, pause) for seed, each in enumerate(prompts)))

    return [turn for episode in asyncio.run(run()) for turn in episode]


def ask(decoder, prompt, keep=True):
    """The turn, and how many tokens were prefilled for it."""
    before = decoder.prefilled_tokens
    (completion,) = asyncio.run(BuiltinGenerator(decoder).generate([Request(prompt, 0, SAMPLING, keep=keep)]))
    return (prompt, completion), decoder.prefilled_tokens - before


def after(turn):
    """The next prompt, of which three tokens have not been read."""
    prompt, completion = turn
    return [*prompt, *completion.token_ids, 7, 8]


@torch.no_grad()
def assert_plain(folder, turns, tolerance=1e-4):
    plain = plain_model(folder)
    for prompt, completion in turns:
        expected = plain_logprobs(plain, completed(prompt, completion.token_ids))
        assert_close(torch.tensor(completion.logprobs), expected, atol=tolerance, rtol=0)


def tokens_not_decoded(episode):
    """A turn's last token is read with the next prompt, and its others while it is decoded."""
    return len(episode[-1][0]) - sum(len(completion.token_ids) - 1 for _, completion in episode[:-1])


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    windows = {"llama": {}, "gemma2": {"sliding_window": 12}}
    return {name: tiny_model(tmp_path_factory.mktemp(name), name, **more) for name, more in windows.items()}


@pytest.fixture
def folder(folders):
    return folders["llama"]


@pytest.fixture(params=["llama", "gemma2"], ids=["batched", "plain"])
def either(request, folders):
    return folders[request.param]


def test_32_turns_prefill_each_token_once(either):
    decoder = make_decoder(either)
    episode = play_all(decoder, [tokens(37, 0)], turns=32)
    assert decoder.prefilled_tokens == tokens_not_decoded(episode)
    assert_plain(either, episode)


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [*((name, {}) for name in DENSE), *(("mistral", {"sliding_window": window}) for window in (4, 40))],
    ids=str,
)
def test_episodes_at_their_own_pace_equal_the_plain_model(tmp_path, architecture, settings):
    decoder = make_decoder(shake(tiny_model(tmp_path, architecture, **settings)))
    prompts = [tokens(21, 0) + tokens(length, length) for length in (0, 0, 11, 11, 30)]
    assert_plain(tmp_path, play_all(decoder, prompts, turns=4, pause=7))


@pytest.mark.parametrize("pause", [0, 3, 40], ids=["together", "while it runs", "later"])
@pytest.mark.parametrize(("length", "shared_pages", "own_pages"), [(5, 0, 1), (96, 5, 2), (100, 6, 1)])  # of 16
def test_equal_prompts_in_separate_calls_are_read_once(folder, pause, length, shared_pages, own_pages):
    decoder = make_decoder(folder)
    turns = play_all(decoder, [tokens(length, 0)] * 8, turns=1, pause=pause)
    assert decoder.prefilled_tokens == length + 7  # the last token is read for its logits
    assert decoder._runner._pages.highest <= shared_pages + 8 * own_pages
    assert_plain(folder, turns)


def test_a_history_that_was_rewritten_is_read_from_where_it_differs(folder):
    decoder = make_decoder(folder)
    first, _ = ask(decoder, tokens(50, 0))
    rewritten, count = ask(decoder, first[0][:41] + tokens(6, 1))
    assert count == 6
    extended, count = ask(decoder, after(first))
    assert count == 3
    assert_plain(folder, [rewritten, extended])


def test_a_request_without_keep_uses_what_is_kept_and_leaves_nothing(either):
    decoder = make_decoder(either)
    assert [ask(decoder, tokens(30, 0), keep=False)[1] for _ in range(2)] == [30, 30]
    turn, count = ask(decoder, after(ask(decoder, tokens(30, 0))[0]), keep=False)
    assert count == 3
    assert_plain(either, [turn])


def test_the_oldest_gives_way_when_room_is_needed(either):
    decoder = make_decoder(either, cache_tokens=150)
    oldest, older, newest = (ask(decoder, [seed, *tokens(59, seed)])[0] for seed in range(3))
    turns, counts = zip(*(ask(decoder, after(turn)) for turn in (older, newest, oldest)), strict=True)
    assert counts == (3, 3, 67)
    assert_plain(either, turns)


def test_new_weights_keep_nothing(tmp_path, either):
    decoder = make_decoder(either)
    first, _ = ask(decoder, tokens(30, 0))
    plain_model(either).save_pretrained(tmp_path)
    decoder.load_weights(named_weights(plain_model(shake(tmp_path))), 1)
    second, count = ask(decoder, after(first))
    assert count == len(second[0])
    assert_plain(tmp_path, [second])


def test_a_recurrent_state_is_not_kept(tmp_path):
    decoder = make_decoder(tiny_model(tmp_path, "lfm2", layer_types=["conv", "full_attention"]))
    second, count = ask(decoder, after(ask(decoder, tokens(30, 0))[0]))
    assert count == len(second[0])
    assert_plain(tmp_path, [second])


@pytest.mark.parametrize("cache_tokens", [1, 120, 1100, 4096])
@pytest.mark.parametrize("prefill_tokens", [16, 4096])
def test_any_mix_of_requests_and_cancellations_is_right_and_loses_no_page(folder, cache_tokens, prefill_tokens):
    decoder, chance = make_decoder(folder, cache_tokens, prefill_tokens=prefill_tokens), random.Random(cache_tokens)
    histories, asked, turns, pages = [tokens(40, 0), tokens(90, 1)], {}, [], decoder._runner._pages
    for ticket in range(120):
        history, keep = chance.choice(histories), chance.random() < 0.7
        start = history[: chance.choice([100, chance.randint(1, len(history))])]
        prompts = [start + tokens(chance.choice([0, 0, 3, 20]), chance.random()) for _ in range(chance.randint(1, 3))]
        asked[ticket] = prompts
        decoder.submit(ticket, [Request(each, ticket, Sampling(chance.randint(1, 4)), keep=keep) for each in prompts])
        if chance.random() < 0.15:
            decoder.cancel(cancelled := chance.choice(list(asked)))
            del asked[cancelled]
        while asked and (chance.random() < 0.65 or ticket == 119):
            for done, completions in decoder.step().items():
                turns += zip(asked.pop(done), completions, strict=True)
                histories.append(after(turns[-1]))
    assert_plain(folder, turns)
    assert pages.highest <= max(pages.allowed, 125)  # one that is too long for the cache runs alone
    decoder.interrupt()
    assert sorted(pages._free) == list(range(1, pages.highest + 1))


def test_a_cancelled_turn_harms_neither_its_episode_nor_one_that_shares_its_pages(folder):
    decoder = make_decoder(folder)
    prompt = after(ask(decoder, tokens(40, 0))[0])

    async def run():
        generator = BuiltinGenerator(decoder)
        cancelled, other = (asyncio.create_task(play(generator, prompt, seed, 2)) for seed in range(2))
        while decoder.prefilled_tokens == 40:
            await asyncio.sleep(0)
        cancelled.cancel()
        return await other

    turns = asyncio.run(run())
    again, count = ask(decoder, prompt)
    assert count == 1
    assert_plain(folder, [*turns, again])


def test_a_tensor_group_follows_its_first_ranks_requests_and_cancellations(folder):
    async def lead(generator):
        with pytest.raises(ValueError, match="vocabulary"):
            await generator.generate([Request([9999], 0, SAMPLING)])
        cancelled = asyncio.create_task(generator.generate([Request([5], 0, Sampling(400), keep=True)]))
        turns = await play(generator, tokens(30, 0), 0, turns=2)
        cancelled.cancel()
        first, second = await asyncio.gather(*(play(generator, after(turns[-1]), seed, 3, 9) for seed in (1, 2)))
        return turns + first + second

    def run(ranks):
        decoder, turns = make_decoder(folder, group=ranks.control), []
        leader = Leader(decoder, ranks.control)
        for _ in ("a step", "the next"):
            if ranks.is_first:
                turns += asyncio.run(lead(BuiltinGenerator(leader)))
                leader.dismiss()
            else:
                follow(decoder, ranks.control, lambda: None)
        return turns, decoder.prefilled_tokens, decoder.interrupt()

    (turns, *first), (_, *second) = run_ranks(2, run)
    assert first == second and len(turns) == 16
    assert_plain(folder, turns)
