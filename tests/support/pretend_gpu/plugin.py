"""Gives pytest's process the pretend device. It must load before torch does."""

import ctypes
import os

from tests.support.pretend_gpu.library import built_library

os.environ["OMP_NUM_THREADS"] = "1"
_labels = ctypes.CDLL(str(built_library()))


def pytest_configure(config):
    from tests.support.pretend_gpu import runtime

    _labels.claim_device()
    runtime.install()
    config.pretend_gpu = runtime.DISPATCH


def pytest_collection_modifyitems(items):
    """Jobs are forked, and autograd refuses to run in the fork of a process that has run it on a device."""
    items.sort(key=lambda item: item.path.name != "test_jobs.py")
