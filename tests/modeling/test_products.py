"""The linear layers and experts that are tuned for a CPU, against the plain ones."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeSparseMoeBlock
from transformers.pytorch_utils import Conv1D

from rljob_worker.modeling.cpu import products
from rljob_worker.modeling.cpu.experts import take_experts_in_turn
from rljob_worker.modeling.cpu.half_weights import HalfMatrices, fits_in_half


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize(("forward", "backward"), [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize("rows", [150, 3, 0])
def test_outputs_and_gradients_are_the_same(rows, forward, backward, monkeypatch):
    monkeypatch.setattr(products, "ONEDNN_FORWARD", forward)
    monkeypatch.setattr(products, "ONEDNN_FAR_AHEAD", backward)
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(256, 384), Conv1D(200, 384), nn.Linear(200, 300, bias=False))
    plain[0].weight.requires_grad_(False)
    fast, micro_batches = copy.deepcopy(plain), torch.randn(2, 2, rows, 256)
    products.reroute_linear_layers(fast)

    def results(model):
        inputs = micro_batches.clone().requires_grad_()
        outputs = [model(micro_batch) for micro_batch in inputs]
        for output in outputs:
            output.sin().sum().backward()
        return outputs, inputs.grad, [parameter.grad for parameter in model.parameters()]

    assert fast(micro_batches[0]).grad_fn.name() == "_LinearBackward"
    assert_close(results(fast), results(plain), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("onednn", [False, True])
@pytest.mark.parametrize("frozen", [(), ("gate_up_proj",), ("gate_up_proj", "down_proj")])
def test_experts_in_turn_equal_transformers_own(frozen, onednn, monkeypatch):
    for name, value in {"ONEDNN_FORWARD": onednn, "ONEDNN_FAR_AHEAD": onednn, "MIN_MULTIPLICATIONS": 0}.items():
        monkeypatch.setattr(products, name, value)
    torch.manual_seed(0)
    sizes = {"hidden_size": 24, "moe_intermediate_size": 16, "num_experts": 6, "experts_implementation": "eager"}
    plain = Qwen3MoeSparseMoeBlock(Qwen3MoeConfig(**sizes))
    for name, parameter in plain.experts.named_parameters():
        nn.init.normal_(parameter, std=0.3).requires_grad_(name not in frozen)
    fast = copy.deepcopy(plain)
    take_experts_in_turn(fast)
    hidden, shares = torch.randn(9, 24), torch.rand(9, 2)
    chosen = torch.tensor([0, 2, 3, 4])[torch.rand(9, 4).argsort()[:, :2]]  # the second and the last get nothing

    def results(block):
        inputs = hidden.clone().requires_grad_(), shares.clone().requires_grad_()
        outputs = block.experts(inputs[0], chosen, inputs[1])
        outputs.sin().sum().backward()
        return outputs, [each.grad for each in (*inputs, *block.experts.parameters())]

    found = results(fast)
    assert found[0].grad_fn.name() == "_InTurnBackward"
    assert_close(found, results(plain), atol=1e-5, rtol=1e-5)


@pytest.mark.skipif(torch.backends.quantized.engine != "x86", reason="this torch has no FBGEMM")
def test_only_weights_that_lose_nothing_are_held_in_half():
    torch.manual_seed(0)
    published, inputs = (0.02 * torch.randn(300, 1000)).bfloat16().float(), torch.randn(7, 1000)
    assert all(fits_in_half(published * 2**power) for power in (-8, 0, 8))
    (outputs,) = HalfMatrices([published]).products(inputs, [7])
    assert_close(outputs.double(), inputs.double() @ published.double().T, atol=5e-6, rtol=0)
    # One step of training, and values beyond either end of float16's range.
    for other in (published + 1e-7, published * 2**12, published * 2**-20, published * torch.nan):
        assert not fits_in_half(other)
