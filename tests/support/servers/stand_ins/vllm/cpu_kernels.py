"""A vLLM plugin with the CPU kernels that its CUDA wheel lacks, in plain torch. The rest stays its own.

A cache is laid out as [block, head, position in the block, feature]. A slot is a block's number times the block size,
plus the position in the block.
"""

import torch


def install():
    from vllm import _custom_ops
    from vllm.v1.sample.ops.topk_topp_sampler import TopKTopPSampler
    from vllm.v1.worker.block_table import BlockTable

    BlockTable.compute_slot_mapping = _map_slots
    TopKTopPSampler.forward_cpu = TopKTopPSampler.forward_native
    _custom_ops.cpu_attn_get_scheduler_metadata = _nothing
    _custom_ops.cpu_attn_reshape_and_cache = _write_cache
    _custom_ops.cpu_attention_with_kv_cache = _attention
    torch.ops._C.prepack_moe_weight = lambda weight, packed, isa: packed.copy_(weight)
    torch.ops._C.cpu_fused_moe = _experts
    torch.ops._C.init_cpu_memory_env = _nothing
    torch.ops._C.greedy_argmax = lambda logits: torch.argmax(logits, dim=-1)


def _nothing(*_, **__):
    return None


def _slots(blocks, positions, block_size):
    return blocks.long() * block_size + positions % block_size


def _map_slots(table, request_count, query_starts, positions):
    owners = torch.repeat_interleave(query_starts[: request_count + 1].diff().long())
    own = positions[: len(owners)]
    blocks = table.block_table.gpu[owners, own // table.block_size]
    table.slot_mapping.gpu.fill_(-1)[: len(owners)] = _slots(blocks, own, table.block_size)


def _write_cache(keys, values, key_cache, value_cache, slots, *_, **__):
    (tokens,) = torch.where(slots >= 0)
    block_size = key_cache.shape[2]
    for cache, new in ((key_cache, keys), (value_cache, values)):
        cache.transpose(1, 2)[slots[tokens] // block_size, slots[tokens] % block_size] = new[tokens]


def _attention(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_):
    block_size, repeats = key_cache.shape[2], query.shape[1] // key_cache.shape[1]
    starts = query_start_loc.tolist()
    for blocks, length, start, end in zip(block_table, seq_lens.tolist(), starts, starts[1:], strict=False):
        seen = torch.arange(length)
        keys, values = (
            cache.transpose(1, 2)[blocks[seen // block_size].long(), seen % block_size].repeat_interleave(repeats, 1)
            for cache in (key_cache, value_cache)
        )
        scores = torch.einsum("qhf,khf->hqk", query[start:end], keys) * scale
        future = seen > seen[length - (end - start) :, None]
        output[start:end] = torch.einsum("hqk,khf->qhf", scores.masked_fill(future, -torch.inf).softmax(-1), values)


def _experts(output, hidden, gate_up, down, gate_up_bias, down_bias, weights, chosen, unweighted, activation, isa):
    assert activation == "silu" and gate_up_bias is None and down_bias is None and not unweighted
    total = torch.zeros_like(hidden)
    for expert in chosen.unique().tolist():
        tokens, choices = torch.where(chosen == expert)
        gate, up = (hidden[tokens] @ gate_up[expert].T).chunk(2, -1)
        result = (torch.nn.functional.silu(gate) * up) @ down[expert].T
        total.index_add_(0, tokens, result * weights[tokens, choices, None])
    output.copy_(total)
