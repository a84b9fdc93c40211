"""Lets SGLang start beside a CPU build of torch. Its makers publish no CPU build of their kernels as a wheel."""

import importlib.abc
import importlib.util
import sys
from types import SimpleNamespace

import torch

# torchvision's compiled part does not load here, and importing it registers shapes for two of its operators.
for _name in ("nms", "qnms"):
    torch.library.define(f"torchvision::{_name}", "(Tensor boxes, Tensor scores, float threshold) -> Tensor")

# It pins the memory that holds the chosen experts, which means nothing without a GPU.
torch.cuda.cudart = lambda: SimpleNamespace(cudaHostRegister=lambda *_: 0)

# Its processor for Qwen's images imports Qwen3.5, which looks these up. They have no body, so a call is an error.
for _name in ("sigmoid_mul", "qk_gemma_rmsnorm", "qk_gemma_rmsnorm_with_gate", "qkvzba_split_reshape_cat_contiguous"):
    torch.library.define(f"sgl_kernel::fused_{_name}_cpu", "(Tensor input) -> Tensor")

torch.library.define("sgl_kernel::murmur_hash32_cpu", "(Tensor seeds, Tensor positions, Tensor columns) -> Tensor")


@torch.library.impl("sgl_kernel::murmur_hash32_cpu", "cpu")
def _noise(seeds, positions, columns):
    """Seeded sampling needs 32 random bits for each seed, position and column. Any hash will do."""
    keys = zip(seeds.tolist(), positions.tolist(), strict=True)
    generators = (torch.Generator().manual_seed(hash(key) % 2**32) for key in keys)
    return torch.stack([torch.randint(2**32, columns.shape, generator=generator) for generator in generators])


class _AbsentKernels(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Any name can be imported from `sgl_kernel`, and calling it is an error: no result is ever made up."""

    def find_spec(self, name, path, target=None):
        ours = name.partition(".")[0] == "sgl_kernel" and not name.endswith(".scalar_type")
        return importlib.util.spec_from_loader(name, self, is_package=True) if ours else None

    def exec_module(self, module):
        def look_up(name):
            def kernel(*_, **__):
                raise RuntimeError(f"{module.__name__}.{name} has no CPU stand-in")

            if name.startswith("__"):
                raise AttributeError(name)
            return kernel

        module.__getattr__ = look_up


sys.meta_path.append(_AbsentKernels())
