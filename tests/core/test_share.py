"""A batch that is divided among ranks behaves as the whole one, and its tokens are sent only where they are wanted."""

import random
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from rljob_worker.core.batch import Batch
from rljob_worker.core.records import Example, Group, Image, Row, Sample, Tokens, Trace
from rljob_worker.core.share import borrow, outline_of, part_of
from rljob_worker.core.stats import Stats
from rljob_worker.runtime.ranks import Ranks
from rljob_worker.training.dealer import Dealer
from tests.support.ranks import run_ranks
from tests.support.shares import divided, in_turns, own_tokens


def random_batch(chance):
    def sequence(prompt):
        mask = [chance.random() < 0.6 for _ in range(chance.randrange(6))]
        return Tokens(prompt + [chance.randrange(3) for _ in mask], [False] * len(prompt) + mask)

    prompts = [[chance.randrange(2) for _ in range(chance.randint(1, 4))] for _ in range(chance.randint(1, 4))]
    batch = Batch.of([[sequence(prompt) for _ in range(chance.randint(1, 3))] for prompt in prompts])
    if chance.random() < 0.5:
        images = [tuple(Image(chance.randbytes(9)) for _ in range(chance.randrange(3))) for _ in prompts]
        experts = torch.arange(3 * len(batch.tokens), dtype=torch.int16).view(-1, 3)
        batch = replace(batch, experts=experts, images=tuple(images[group] for group in batch.groups.tolist()))
    count = len(batch.sequence_of_token)
    return batch.with_per_token(place=torch.arange(count), pair=torch.arange(2.0 * count).view(count, 2))


def assert_same(one, other):
    names = ("tokens", "loss_mask", "lengths", "groups", "loss_lengths", "sequence_of_token", "per_token", "experts")
    assert one.images == other.images or not any(one.images + other.images)
    torch.testing.assert_close(*([getattr(batch, name) for name in names] for batch in (one, other)), rtol=0, atol=0)


def compare_with_whole_batches(ranks):
    for chance in map(random.Random, range(60)):
        batch = random_batch(chance)
        holders = torch.tensor([chance.randrange(ranks.size) for _ in range(len(batch))])
        share = divided(batch, lambda _, holders=holders: holders, ranks)
        assert_same(divided(batch, None, ranks), batch)
        torch.testing.assert_close(vars(outline_of(share)), vars(outline_of(batch)))
        assert len(share.tokens) == batch.lengths[holders == ranks.rank].sum()
        assert not any(images for images, holder in zip(share.images, holders, strict=False) if holder != ranks.rank)

        chosen = chance.choices(range(len(batch)), k=chance.randint(1, 8))
        batch, share = batch.select(chosen), share.select(chosen)
        own, values = own_tokens(share, batch), batch.per_token["place"]
        assert torch.equal(share.per_token["place"], values[own])
        assert torch.equal(share.sum_per_sequence(values[own]), batch.sum_per_sequence(values))
        assert torch.equal(share.spread(share.lengths), batch.spread(batch.lengths)[own])

        wanted = [torch.tensor([chance.random() < 0.5 for _ in chosen]) for _ in range(ranks.size)]
        mine = wanted[ranks.rank].nonzero()[:, 0].tolist()
        assert_same(part_of(borrow(share, wanted), mine), batch.select(mine))
    return True


def test_a_share_agrees_with_the_whole_batch_however_it_is_divided():
    assert run_ranks(3, compare_with_whole_batches) == [True] * 3


def test_equal_placeholders_for_different_images_are_no_prefix():
    def outline(*groups):
        found = outline_of(Batch.of([[Tokens([1, 3, 3], [False] * 3, (Image(i),)) for i in each] for each in groups]))
        return found.group_prefix.tolist(), found.batch_prefix

    assert outline([b"a", b"a"], [b"a"]) == ([3, 3, 3], 3)
    assert outline([b"a", b"a"], [b"b"]) == ([3, 3, 3], 0)
    assert outline([b"a", b"b"], [b"a"]) == ([0, 0, 3], 0)


def borrow_what_is_held(ranks):
    share = divided(random_batch(random.Random(0)), in_turns(ranks), ranks)
    with patch("torch.distributed.isend", side_effect=AssertionError):
        return borrow(share, [share.holders == rank for rank in range(ranks.size)]).tokens is share.tokens


def test_tokens_that_are_where_they_are_wanted_are_neither_sent_nor_copied():
    assert run_ranks(2, borrow_what_is_held) == [True, True]


def test_a_replaced_loss_mask_is_refused():
    share = divided(random_batch(random.Random(0)), in_turns(Ranks()), Ranks())
    with pytest.raises(ValueError, match="weights of 0"):
        borrow(replace(share, loss_mask=torch.zeros_like(share.loss_mask)), [share.holders == 0])


def record_own_values(ranks):
    stats = Stats(ranks, (warnings := []).append)
    values = torch.tensor([[], [1.0, 2.0, 3.0], [10.0]][ranks.rank])
    for record in (stats.mean, stats.minimum, stats.maximum, stats.total):
        record(record.__name__, values)
    return stats.collect(), warnings


def test_statistics_span_the_ranks_and_a_total_that_cannot_is_warned_of():
    for metrics, (warning,) in run_ranks(3, record_own_values):
        assert [metrics[name] for name in ("mean", "minimum", "maximum")] == [4, 1, 10]
        assert "total differs between ranks" in warning


def test_versions_on_both_sides_of_16_bits_give_their_staleness():
    versions = [[32_766, 32_767], [32_767, 32_768]]
    samples = tuple(Sample((Trace.completing([1], [2, 3], [0, 0], each),), False, "") for each in versions)
    batch, _ = Dealer(Ranks(), in_turns(Ranks())).tokens([Group(Example(Row(0, "", ""), ()), samples)], step=70_001)
    assert batch.per_token["staleness"].tolist() == [70_000 - version for each in versions for version in each]
