"""A `cuda:0` for a machine without one. `pytest -p tests.support.pretend_gpu.plugin tests/gpu` runs on it.

Its tensors are host memory under CUDA's name, so the numbers are real. It refuses what a GPU refuses, and counts
launches and waits. It shows nothing of real kernels, compilation, streams, NCCL or speed.
"""
