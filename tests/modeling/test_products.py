"""oneDNN's linear layers against torch's own."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from transformers.pytorch_utils import Conv1D

from rljob_worker.modeling.cpu import products


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize(("forward", "backward"), [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize("rows", [150, 3, 0])
def test_outputs_and_gradients_are_the_same(rows, forward, backward, monkeypatch):
    monkeypatch.setattr(products, "ONEDNN_FORWARD", forward)
    monkeypatch.setattr(products, "ONEDNN_BACKWARD", backward)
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
