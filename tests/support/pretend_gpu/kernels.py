"""The operators that only CUDA has, by their contracts, on host tensors."""

from itertools import pairwise

import torch

aten = torch.ops.aten


def _runs(query, key, value, query_bounds, key_bounds, most_queries, most_keys, causal, options):
    """For each run that has keys: its queries' and keys' places, and which of them see which."""
    if query.dtype not in (torch.float16, torch.bfloat16):
        raise RuntimeError("FlashAttention only support fp16 and bf16 data type")
    assert query.dtype == key.dtype == value.dtype and query.shape[-1] % 8 == 0
    assert query.stride(-1) == key.stride(-1) == value.stride(-1) == 1
    counts = key_bounds.diff() if options.get("seqused_k") is None else options["seqused_k"]
    assert all(each.dtype == torch.int32 and each.is_contiguous() for each in (query_bounds, key_bounds, counts))
    assert len(query_bounds) == len(key_bounds) == len(counts) + 1 <= 65536
    assert most_queries > 1 or query.shape[1] == key.shape[1], "the kernel would rearrange the heads"
    starts = key_bounds.tolist()
    for (first, end), start, count in zip(pairwise(query_bounds.tolist()), starts, counts.tolist(), strict=False):
        assert end - first <= most_queries and 0 <= count <= most_keys and (not count or 0 <= start <= len(key) - count)
        if count:
            yield slice(first, end), slice(start, start + count), _masking(end - first, count, causal, options)


def _masking(queries, keys, causal, options):
    """As the CPU's kernel takes it. In the GPU's, the last query goes with the last key."""
    causal, left = causal or options.get("window_size_right") == 0, options.get("window_size_left")
    mask = None
    if left is not None or (causal and queries != keys):
        behind = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
        hidden = ((behind < 0) & causal) | (behind > (keys if left is None else left))
        mask = torch.zeros(queries, keys).masked_fill_(hidden, -torch.inf)
    return {"dropout_p": 0.0, "is_causal": causal and mask is None, "attn_mask": mask, "scale": options["scale"]}


def _by_head(*tensors):
    return [tensor.float().transpose(0, 1)[None] for tensor in tensors]


def _flash(query, key, value, query_bounds, key_bounds, most_queries, most_keys, dropout, causal, debug, **options):
    assert not dropout
    # What the kernel leaves for a run without keys.
    output, log_totals = query.new_zeros(query.shape), torch.full((query.shape[1], len(query)), torch.inf)
    layout = query_bounds, key_bounds, most_queries, most_keys, causal
    for own, seen, masking in _runs(query, key, value, *layout, options):
        inputs = _by_head(query[own], key[seen], value[seen])
        attended, totals = aten._scaled_dot_product_flash_attention_for_cpu(*inputs, **masking)
        output[own], log_totals[:, own] = attended[0].transpose(0, 1), totals[0]
    return output, log_totals, torch.empty(2, dtype=torch.uint64), torch.empty(0), torch.empty(0)


def _flash_back(d_output, query, key, value, output, log_totals, *others, **options):
    *layout, dropout, causal, _, _ = others
    assert not dropout and log_totals.shape == (query.shape[1], len(query)) and log_totals.is_contiguous()
    assert log_totals.dtype == torch.float32 and d_output.dtype == output.dtype == query.dtype
    d_query, d_key, d_value = (torch.full_like(tensor, torch.nan) for tensor in (query, key, value))
    for own, seen, masking in _runs(query, key, value, *layout, causal, options):
        inputs = _by_head(d_output[own], query[own], key[seen], value[seen], output[own], log_totals.T[own])
        gradients = aten._scaled_dot_product_flash_attention_for_cpu_backward(*inputs, **masking)
        d_query[own], d_key[seen], d_value[seen] = (gradient[0].transpose(0, 1) for gradient in gradients)
    return d_query, d_key, d_value


def _product(left, right, out_dtype):
    assert left.dtype == right.dtype and out_dtype in (left.dtype, torch.float32)
    return left.to(out_dtype) @ right.to(out_dtype)


ONLY_ON_CUDA = {
    aten._flash_attention_forward.default: _flash,
    aten._flash_attention_backward.default: _flash_back,
    aten.mm.dtype: _product,
    aten.histc.default: lambda values, *bins: torch.histc(values.double(), *bins).to(values.dtype),
}
