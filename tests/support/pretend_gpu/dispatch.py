"""Runs each operator on the pretend device's tensors, by CUDA's rules."""

import traceback
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from tests.support.pretend_gpu.kernels import ONLY_ON_CUDA

on_device, on_host = torch.ops.pretend_gpu.on_device.default, torch.ops.pretend_gpu.on_host.default
REGISTERED = []  # the addresses that cudaHostRegister has pinned
_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
_READS_VALUES = ("_local_scalar_dense", "nonzero", "bincount", "_unique2", "masked_select", "equal", "is_nonzero")


@dataclass
class Costs:
    launches: list = field(default_factory=list)  # operators' names and their tensors' shapes
    waits: list = field(default_factory=list)  # for each: its cause, and the worker's functions that it was in
    graphs: list = field(default_factory=list)  # those that were recorded


class Dispatch(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False  # nothing is compiled under it, and guarding against that is slow

    def __init__(self):
        super().__init__()
        self.costs = None
        self.recording = None

    @contextmanager
    def counting(self):
        self.costs = Costs()
        try:
            yield self.costs
        finally:
            self.costs = None

    def wait(self, cause):
        if self.recording is not None:
            raise RuntimeError(f"operation not permitted when stream is capturing: {cause}")
        if self.costs:
            callers = (frame.f_code for frame, _ in traceback.walk_stack(None))
            self.costs.waits.append((cause, *(code.co_name for code in callers if "rljob_worker" in code.co_filename)))

    def launch(self, name, *shapes):
        if self.costs:
            self.costs.launches.append((name, *shapes))

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operator.overloadpacket.__name__
        tensors, target = _tensors([*args, *kwargs.values()]), kwargs.get("device")
        from_gpu = any(tensor.is_cuda for tensor in tensors)
        to_gpu = target.type == "cuda" if target else from_gpu
        if operator in (on_device, on_host) or not (from_gpu or to_gpu) or torch.Tag.inplace_view in operator.tags:
            return operator(*args, **kwargs)
        if self._must_wait(operator, name, args, kwargs, tensors, from_gpu != to_gpu):
            self.wait(name)
        if not operator.is_view and "empty" not in name:
            self.launch(name, *(tensor.shape for tensor in tensors))

        hosts = {id(tensor): on_host(tensor) if tensor.is_cuda else tensor for tensor in tensors}
        args, values = _mapped(lambda tensor: hosts[id(tensor)], (args, list(kwargs.values())))
        kwargs = dict(zip(kwargs, values, strict=True))
        kwargs |= {"device": torch.device("cpu")} if target and to_gpu else {}
        kwargs.pop("pin_memory", None)
        kernel = ONLY_ON_CUDA.get(operator, operator)
        results = kernel(*args, **kwargs)
        if self.recording is not None and not operator.is_view:
            self.recording.append((kernel, args, kwargs, _tensors(results)))
        given = {id(hosts[id(tensor)]): tensor for tensor in tensors}  # which an operator may return
        label = on_device if to_gpu else lambda tensor: tensor
        return _mapped(lambda each: given[id(each)] if id(each) in given else label(each), results)

    def _must_wait(self, operator, name, args, kwargs, tensors, changes_side):
        """Raises where CUDA would not take tensors from both sides."""
        on_both = any(t.is_cuda for t in tensors) and any(t.is_cpu and t.dim() for t in tensors)
        if name == "copy_" and args[0].device != args[1].device and args[1].dim():
            return not (args[2:] == (True,) and _is_pinned(args[1] if args[1].is_cpu else args[0]))
        if name == "_to_copy" and changes_side:
            return not (kwargs.get("non_blocking") and (args[0].is_cuda or _is_pinned(args[0])))
        if on_both and not (name in _INDEXING and args[0].is_cuda):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} got cuda:0 and cpu")
        by_mask = name in _INDEXING and any(index is not None and index.dtype == torch.bool for index in args[1])
        of_unknown_size = operator is torch.ops.aten.repeat_interleave.Tensor and not kwargs.get("output_size")
        return on_both or by_mask or of_unknown_size or name in _READS_VALUES


def replay(recording):
    """The same kernels on the same memory, with whatever numbers from the host they were recorded with."""
    with _disable_current_modes(), torch.no_grad():
        for kernel, args, kwargs, results in recording:
            for old, new in zip(results, _tensors(kernel(*args, **kwargs)), strict=True):
                if new is not old:
                    old.copy_(new)


def _tensors(tree):
    if isinstance(tree, list | tuple):
        return [tensor for branch in tree for tensor in _tensors(branch)]
    return [tree] if isinstance(tree, torch.Tensor) else []


def _mapped(change, tree):
    """torch's own `tree_map` would take most of these tests' time."""
    if isinstance(tree, list | tuple):
        return type(tree)([_mapped(change, branch) for branch in tree])
    return change(tree) if isinstance(tree, torch.Tensor) else tree


def _is_pinned(tensor):
    return getattr(tensor, "pretends_pinned", False) or any(tensor.data_ptr() in each for each in REGISTERED)
