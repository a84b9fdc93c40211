"""Attention over a pack against a softmax over each whole sequence."""

from unittest.mock import patch

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from rljob_worker.modeling import blockwise, passes
from rljob_worker.modeling.attention import Form
from rljob_worker.modeling.row import Input, lay_out

# Two tokens, so that sequences often start alike, contain each other or are equal.
sequences = st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=14), min_size=1, max_size=6)


def plain_attention(query, key, value, window):
    behind = torch.arange(query.shape[2])[:, None] - torch.arange(query.shape[2])
    scores = query @ key.repeat_interleave(2, 1).mT * 0.3
    weights = scores.masked_fill((behind < 0) | (behind >= (window or 99)), -torch.inf).softmax(-1)
    return (weights @ value.repeat_interleave(2, 1)).transpose(1, 2)


@given(sequences, st.sampled_from([None, 1, 3, 9]), st.sampled_from([1, 4, 64]), st.sampled_from([1, 3, 64]))
def test_outputs_and_gradients_equal_the_plain_ones(sequences, window, block, shortest):
    row = lay_out([Input(torch.tensor(ids)) for ids in sequences])
    tokens, positions, segments, paths = row.tokens, row.positions, row.segments, row.paths
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(1, heads, tokens.numel(), 8, generator=generator).requires_grad_() for heads in (4, 2, 2)]
    with patch.object(blockwise, "FEWEST_QUERIES", block), patch.object(passes, "SHORTEST_SHARED", shortest):
        heads = (each[0].transpose(0, 1) for each in inputs)
        actual = segments.attend(0, *heads, Form(0.3, window))[None, torch.cat(paths)]
    expected = torch.cat([plain_attention(*(tensor[:, :, path] for tensor in inputs), window) for path in paths], 1)

    assert [tokens[0, path].tolist() for path in paths] == sequences
    assert all(positions[0, path].tolist() == list(range(len(path))) for path in paths)
    assert tokens.numel() == len({tuple(ids[: end + 1]) for ids in sequences for end in range(len(ids))})
    assert_close(actual, expected)
    gradients = [torch.autograd.grad(outputs.sin().sum(), inputs) for outputs in (actual, expected)]
    assert_close(*gradients, atol=1e-4, rtol=1e-4)
