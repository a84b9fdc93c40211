"""What only a GPU can show. Each check runs in a fresh process, since CUDA does not survive the other tests' forks."""

import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from torch.testing import assert_close

from rljob_worker.batch import Batch
from rljob_worker.modeling.packing import pack
from rljob_worker.ranks import Ranks
from tests.algorithms.toy import toy_spec
from tests.engines.cases import Case
from tests.modeling.networks import network_of
from tests.support.jobs import read_rows, write_manifest
from tests.support.manifests import rljob
from tests.support.tiny import plain_logprobs, plain_model, random_groups, tiny_model

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.device_count(), reason="there is no CUDA GPU")]

GROUPS = random_groups([(40, 30, 1, 70), (1, 9), (20, 33, 0)])


def in_a_fresh_process(check, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(check, *arguments).result()


def check_packed_against_plain(folder, dtype, tolerance):
    plain = plain_model(folder)
    expected = torch.cat([plain_logprobs(plain, sequence) for group in GROUPS for sequence in group])
    expected.sum().backward()
    network = network_of(folder, dtype=dtype).cuda()
    logprobs = network(pack(Batch.of(GROUPS), "language").to(torch.device("cuda"))).logprobs
    logprobs.sum().backward()

    assert_close(logprobs.cpu(), expected, atol=tolerance, rtol=0)
    ours, theirs = (torch.cat([p.grad.flatten().float().cpu() for p in m.parameters()]) for m in (network.model, plain))
    assert (ours - theirs).norm() < tolerance * theirs.norm()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.06)])
@pytest.mark.parametrize("window", [None, 8])
def test_packed_attention_equals_the_plain_one(tmp_path, dtype, tolerance, window):
    in_a_fresh_process(
        check_packed_against_plain, tiny_model(tmp_path, "mistral", sliding_window=window), dtype, tolerance
    )


def check_offload(folder):
    engine = Case().engine(Ranks(device=torch.device("cuda", 0)), folder, trained=False, role="reference")
    before, held = engine.forward(Batch.of(GROUPS)).logprobs, torch.cuda.memory_allocated()
    size = sum(weight.nbytes for _, weight in engine.weights())
    engine.offload()
    assert torch.cuda.memory_allocated() <= held - size
    assert torch.equal(engine.forward(Batch.of(GROUPS)).logprobs, before)


def test_an_offloaded_model_frees_the_gpu_and_comes_back_the_same(tmp_path):
    in_a_fresh_process(check_offload, tiny_model(tmp_path))


@pytest.mark.parametrize("algorithm", ["grpo", "ppo", "sft", "dpo"])
def test_a_job_learns_in_bfloat16(tmp_path, algorithm):
    actor = tiny_model(tmp_path / "actor", chat=False)
    spec = toy_spec(tmp_path, actor, algorithm, steps=20, accelerator="nvidia.com/gpu")
    result = rljob("run", write_manifest(tmp_path, spec), "--output", tmp_path / "output")
    assert result.returncode == 0, result.stdout + result.stderr

    lines = read_rows(tmp_path / "output/metrics.jsonl")
    scores = [line["reward"] if "reward" in line else -line["loss"] for line in lines if line["step"]]
    assert lines[-1]["memory/peak_device_bytes"] > 0
    assert statistics.mean(scores[-3:]) > statistics.mean(scores[:3]) + 0.2
    assert max(line.get("logprob_mismatch", 0) for line in lines) < 0.05
