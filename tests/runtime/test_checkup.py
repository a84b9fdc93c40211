"""What the ranks find out before they train."""

import io
import json
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from rljob_worker.runtime import checkup
from rljob_worker.runtime.reporting import DeviceFault, Reporter
from rljob_worker.supervisor.outcomes import outcome_of_error
from tests.support.ranks import run_ranks


def lose_the_gpu(*_):
    raise RuntimeError("CUDA error: uncorrectable ECC error encountered\nCompile with TORCH_USE_CUDA_DSA")


@pytest.mark.parametrize(
    ("product", "words"),
    [(lose_the_gpu, "does not work: CUDA error: uncorrectable ECC error encountered"), (torch.maximum, "wrongly.")],
)
def test_a_device_that_fails_or_errs_blames_its_node(monkeypatch, product, words):
    checkup.check_device("cpu", 0)
    monkeypatch.setattr(torch.Tensor, "__matmul__", lambda a, b: (product if a.is_floating_point() else torch.mm)(a, b))
    with pytest.raises(DeviceFault) as fault:
        checkup.check_device("cpu", 0)
    outcome = outcome_of_error(fault.value, "rank 0")
    assert (outcome.ending, outcome.reason) == ("retry", "DeviceFault") and outcome.message.endswith(words)


def test_a_pod_is_as_slow_as_its_slowest_rank():
    assert checkup.slow_pods([1.0, 1.1, 0.9, 3.0, 1.0, 1.9], ranks_per_pod=2) == {1: 3.0}
    assert checkup.slow_pods([2.5, 1.0], ranks_per_pod=1) == {0: 2.5}


def check_with_a_slow_last_rank(ranks, log):
    if ranks.rank == 2:
        torch.Tensor.__matmul__ = lambda a, b: time.sleep(0.1) or torch.mm(a, b)
    torch.set_num_threads(1)
    checkup.check_ranks(replace(ranks, local_rank=0), 1, Path(log), Reporter(pipe := io.BytesIO()))
    return {line.pop("kind"): line for line in map(json.loads, pipe.getvalue().splitlines())}


def test_the_ranks_name_a_slow_one_and_warn_of_sockets(tmp_path):
    (log := tmp_path / "log").write_text("pod:7:7 [0] NCCL INFO Using network Socket\npod:7:7 [0] NCCL INFO comm 0x1\n")
    told = run_ranks(3, check_with_a_slow_last_rank, log)[0]
    assert "2" in told["checkup"]["checkup"]["slowTrainers"]
    assert " over Socket, " in told["checkup"]["checkup"]["network"] and "RDMA" in told["warning"]["text"]
