"""Megatron Core names CUDA in a few places. With those pointed at the CPU, all of its own code runs unchanged.

This changes torch for the rest of the process, so call it only in a forked one.
"""

import inspect
from contextlib import nullcontext
from functools import cache, wraps

import torch

_FACTORIES = ("tensor", "zeros", "ones", "empty", "full")


@cache
def let_megatron_run_on_cpu():
    from megatron.core.tensor_parallel import random
    from megatron.core.transformer.moe import token_dispatcher

    torch.cuda.get_rng_state = random._get_cuda_rng_state = lambda *args, **kwargs: torch.get_rng_state()
    random._set_cuda_rng_state = lambda state, *args, **kwargs: torch.set_rng_state(state)
    torch._dynamo.config.disable = True
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda device=None: None
    # The experts' dispatcher copies its counts to the host on a stream of their own.
    torch.cuda.Stream, torch.cuda.stream = _Stream, lambda stream: nullcontext()
    torch.cuda.current_stream = lambda device=None: _Stream()
    token_dispatcher.maybe_move_tensor_to_cpu = _as_if_moved
    torch.distributed.all_gather = _of_any_sizes(torch.distributed.all_gather)
    torch.cuda.FloatTensor = torch.FloatTensor
    torch.Tensor.type = _as_megatron_expects(torch.Tensor.type)
    for name in _FACTORIES:
        setattr(torch, name, _on_cpu(getattr(torch, name)))


class _Stream:
    """On a CPU, all work is done by the time its call returns."""

    def wait_stream(self, other):
        pass

    def record_event(self):
        return self

    def synchronize(self):
        pass


def _as_if_moved(tensor, as_numpy=False, record_stream=False):
    return tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor


def _of_any_sizes(all_gather):
    """NCCL gathers parts of different sizes, by a broadcast from each rank. gloo does not."""

    def gather(parts, own, group=None, **options):
        if len({part.shape for part in parts}) == 1:
            return all_gather(parts, own, group=group, **options)
        parts[group.rank()].copy_(own)
        for rank, part in enumerate(parts):
            torch.distributed.broadcast(part, group=group, group_src=rank)
        return None

    return gather


def _on_cpu(factory):
    @wraps(factory)
    def make(*args, **kwargs):
        return factory(*args, **kwargs | ({"device": "cpu"} if kwargs.get("device") == "cuda" else {}))

    return make


def _as_megatron_expects(type_method):
    """Its optimizers tell float32 from bfloat16 by names such as torch.cuda.FloatTensor."""

    def named(tensor, *args, **kwargs):
        result = type_method(tensor, *args, **kwargs)
        asked_by_megatron = inspect.currentframe().f_back.f_globals["__name__"].startswith("megatron.")
        return result.replace("torch.", "torch.cuda.") if asked_by_megatron and isinstance(result, str) else result

    return named
