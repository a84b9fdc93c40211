"""A fast twin is used only while it is right, and the compiled ones are compiled once for all lengths."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

from rljob_worker.core.batch import Batch
from rljob_worker.modeling import cached_attention, head, leaves  # noqa: F401 (so that its leaves are listed)
from rljob_worker.modeling.cuda import fusing
from rljob_worker.modeling.layers import fuse_layers
from rljob_worker.modeling.outputs import Wants
from rljob_worker.modeling.packing import pack
from tests.modeling.networks import network_of
from tests.support.tiny import plain_logprobs, plain_model, random_groups, tiny_model

CPU = torch.device("cpu")


@pytest.fixture
def warnings(monkeypatch):
    monkeypatch.setattr(leaves, "_leaves", [])
    monkeypatch.setattr(leaves, "_warn", (heard := []).append)
    return heard


def doubling(twin):
    leaf = leaves.Leaf("doubling", lambda numbers: numbers * 2, lambda like: [(like(9),)], cpu=twin)
    leaves.check_leaves(CPU, torch.float32)
    return leaf


def test_a_twin_that_passes_its_check_is_used(warnings):
    calls = []
    assert doubling(lambda numbers: calls.append(len(numbers)) or numbers + numbers)(torch.ones(2)).tolist() == [2, 2]
    assert (calls, warnings) == ([9, 2], [])


@pytest.mark.parametrize(
    ("twin", "cause"),
    [
        (lambda numbers: numbers * 2.01, "its result is off by"),
        (lambda numbers: numbers * torch.nan, "off by nan"),
        (lambda numbers: (numbers * 2).double(), "it gives torch.float64"),
        (lambda numbers: numbers.view(9) * 2, "shape '[9]' is invalid"),  # only after its check
    ],
)
def test_a_wrong_or_failing_twin_gives_way_with_one_warning(warnings, twin, cause):
    leaf = doubling(twin)
    assert [leaf(torch.ones(2)).tolist() for _ in range(2)] == [[2, 2]] * 2
    [warning] = warnings
    assert "doubling" in warning and cause in warning


def test_a_lack_of_memory_is_not_the_twins_fault(warnings):
    def twin(numbers):
        if len(numbers) > 9:
            raise torch.OutOfMemoryError
        return numbers * 2

    with pytest.raises(torch.OutOfMemoryError):
        doubling(twin)(torch.ones(10))
    assert warnings == []


def test_a_variant_that_is_compiled_after_the_start_is_checked_too(warnings, monkeypatch):
    monkeypatch.setattr(fusing, "_compiled", lambda plain: lambda rows: plain(rows) + (rows.dim() > 1))
    leaf = doubling(fusing.fused(lambda numbers: numbers * 2))
    assert (leaf(torch.ones(1)).tolist(), warnings) == ([2], [])
    assert (leaf(torch.ones(1, 2)).tolist(), len(warnings)) == ([[2, 2]], 1)


def test_the_backward_passs_thread_may_compile_many_variants(monkeypatch):
    monkeypatch.setattr(fusing, "_compiled", cache(lambda f: torch.compile(f, backend="eager", **fusing.OPTIONS)))
    double = fusing.fused(lambda rows: rows * 2)
    double(torch.ones(2, 2))
    with ThreadPoolExecutor(1) as thread:
        assert [each.sum() for each in thread.map(double, (torch.ones(2, n) for n in range(12)))] == [*range(0, 48, 4)]


@pytest.mark.parametrize("compiler", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_fused_functions_are_right_and_new_lengths_compile_nothing(tmp_path, monkeypatch, compiler):
    counter = CompileCounterWithBackend(compiler)
    monkeypatch.setattr(head, "CHUNK_LOGITS", 3000)
    monkeypatch.setattr(fusing, "_compiled", cache(lambda f: torch.compile(f, backend=counter, **fusing.OPTIONS)))
    network, plain = network_of(tiny_model(tmp_path, "qwen3")), plain_model(tmp_path)
    fuse_layers(network.model)
    for leaf in leaves._leaves:
        if leaf.cuda.__module__ == fusing.__name__:
            monkeypatch.setattr(leaf, "_in_use", {("cpu", torch.float32): leaf.cuda})

    def compilations_after(*shapes):
        groups = random_groups(shapes)
        actual = network(pack(Batch.of(groups), "language"), Wants(entropy=True)).logprobs
        expected = torch.cat([plain_logprobs(plain, sequence) for group in groups for sequence in group])
        (actual.sum() + expected.sum()).backward()
        assert_close(actual, expected, atol=1e-5, rtol=1e-5)
        assert_close(*([p.grad for p in model.parameters()] for model in (network, plain)), atol=1e-3, rtol=1e-3)
        return counter.frame_count

    first = compilations_after((70, 9, 12))
    assert first >= 8
    assert [compilations_after(*shapes) for shapes in ([(81, 5, 30), (3, 4)], [(100, 17, 3, 44)])] == [first] * 2
