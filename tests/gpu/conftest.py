"""These tests run on a real GPU under `make gpu`, and on the pretend one under `make test`."""

import pytest
import torch

from rljob.local import devices
from rljob.local.process import start_python
from rljob_worker.runtime.ranks import Ranks
from tests.support import jobs


@pytest.fixture(scope="package", autouse=True)
def gpu(pytestconfig):
    pretends = hasattr(pytestconfig, "pretend_gpu")
    if not pretends and not torch.cuda.is_available():
        pytest.skip("there is no CUDA GPU")
    with pytest.MonkeyPatch.context() as patch:
        if pretends:
            patch.setattr(devices, "_visible_gpus", lambda: ["0"])
        else:
            patch.setattr(jobs, "ForkedWorker", start_python)  # CUDA does not survive a fork
        yield torch.device("cuda", 0)


@pytest.fixture
def ranks(gpu):
    return Ranks(device=gpu)


@pytest.fixture
def counting(pytestconfig):
    if not hasattr(pytestconfig, "pretend_gpu"):
        pytest.skip("only the pretend device counts launches and waits")
    return pytestconfig.pretend_gpu.counting
