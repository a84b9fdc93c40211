"""The parts of `torch.cuda` that the worker calls."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
import torch.distributed as dist

from rljob_worker.modeling.cuda import fusing
from tests.support.pretend_gpu.dispatch import REGISTERED, Dispatch, on_host, replay

DISPATCH = Dispatch()
_H100 = {"total_memory": 80 << 30, "memory_clock_rate": 2_619_000, "memory_bus_width": 5120}


class Stream:
    def __init__(self, device):
        self.device = device


class Event:
    """Nothing is queued, so everything has happened."""

    def record(self):
        pass

    def synchronize(self):
        pass


class Graph:
    def __init__(self):
        self.recording = []

    def pool(self):
        return (0, 1)

    def replay(self):
        DISPATCH.launch("graph")
        replay(self.recording)


@contextmanager
def _record(graph, pool, stream, capture_error_mode):
    if DISPATCH.costs:
        DISPATCH.costs.graphs.append(graph)
    DISPATCH.recording = graph.recording
    try:
        yield
    finally:
        DISPATCH.recording = None


def _pinned(tensor):
    copy = tensor.clone()
    copy.pretends_pinned = True
    return copy


def _register(address, size, flags):
    REGISTERED.append(range(address, address + size))
    return 0


def _attention(query, key, value, attn_mask=None, **options):
    """A torch that was built with CUDA would ask the driver which kernel to take."""
    if not query.is_cuda:
        return torch._C._nn.scaled_dot_product_attention(query, key, value, attn_mask, **options)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(~attn_mask, -torch.inf)
    return torch.ops.aten._scaled_dot_product_attention_math(query, key, value, attn_mask, **options)[0]


def install():
    """For the rest of this process, and for all that it forks."""
    cuda = {
        "_lazy_init": lambda: None,
        "set_device": lambda device: None,
        "synchronize": lambda device=None: DISPATCH.wait("synchronize"),
        "get_device_name": lambda device=None: "Pretend H100",
        "get_device_capability": lambda device=None: (9, 0),
        "get_device_properties": lambda device: SimpleNamespace(**_H100),
        "max_memory_allocated": lambda device=None: 1,
        "Stream": Stream,
        "current_stream": Stream,
        "stream": nullcontext,
        "cudart": lambda: SimpleNamespace(cudaHostRegister=_register),
        "check_error": lambda code: None,
        "Event": Event,
        "CUDAGraph": Graph,
        "graph": _record,
    }
    vars(torch.cuda).update(cuda)
    storage, as_list, join = torch.Tensor.untyped_storage, torch.Tensor.tolist, dist.init_process_group
    torch.nn.functional.scaled_dot_product_attention = _attention
    torch.Tensor.pin_memory = _pinned
    torch.Tensor.untyped_storage = lambda self: storage(on_host(self) if self.is_cuda else self)
    torch.Tensor.tolist = lambda self: as_list(self.cpu() if self.is_cuda else self)
    dist.init_process_group = lambda backend, **options: join("gloo", **options)
    fusing._compiled = lambda function: function  # the compiler does not run under a dispatch mode
    torch._C._set_only_lift_cpu_tensors(True)  # so that `torch.tensor(..., device=)` is a copy that the mode sees
    torch.autograd.set_multithreading_enabled(False)
    DISPATCH.__enter__()
