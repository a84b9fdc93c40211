import torch
from hypothesis import given
from hypothesis import strategies as st

from rljob_worker.core.batch import Batch
from rljob_worker.modeling.packing import pack, pad
from rljob_worker.modeling.splitting import split
from tests.support.tiny import completed, random_groups

shapes = st.lists(
    st.tuples(st.integers(1, 12), st.lists(st.integers(0, 12), min_size=1, max_size=5)).map(lambda s: (s[0], *s[1])),
    min_size=1,
    max_size=6,
)


@given(shapes, st.integers(1, 5), st.integers(1, 60), st.booleans(), st.booleans())
def test_micro_batches_cover_the_batch_within_the_budget(shapes, ranks, budget, whole_groups, packed):
    batch = Batch.of(random_groups(shapes), whole_groups)
    shares = split(batch, "language", ranks, budget, packed)
    micro_batches = [micro_batch for share in shares for micro_batch in share]

    assert len(shares) == ranks
    assert sorted(index for micro_batch in micro_batches for index in micro_batch) == list(range(len(batch)))
    for micro_batch in micro_batches:
        part = batch.select(micro_batch)
        indivisible = len(part.group_members()) == 1 if whole_groups else len(part) == 1
        assert indivisible or (pack if packed else pad)(part, "language").tokens.numel() <= budget
        if whole_groups:
            assert len(part) == int(torch.isin(batch.groups, part.groups).sum())


def test_a_system_prompt_counts_once_toward_the_budget():
    batch = Batch.of([[completed([*range(10), own], [5, 6])] for own in range(20, 26)])
    [micro_batches] = split(batch, "language", 1, 16)
    assert [pack(batch.select(members), "language").tokens.numel() for members in micro_batches] == [16, 16]


def test_one_large_group_is_spread_over_the_ranks():
    shares = split(Batch.of(random_groups([(4, *[20] * 8)])), "language", 2, 10_000)
    assert [sum(map(len, share)) for share in shares] == [4, 4]
