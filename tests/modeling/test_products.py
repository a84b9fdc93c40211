"""oneDNN's linear layers against torch's own."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from transformers.pytorch_utils import Conv1D

from rljob_worker.modeling import products


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize(("rows", "rerouted"), [(150, True), (3, False), (0, False)])
def test_outputs_and_gradients_are_the_same(rows, rerouted, monkeypatch):
    monkeypatch.setattr(products, "REROUTE_LAYERS", True)
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(256, 384), Conv1D(200, 384), nn.Linear(200, 300, bias=False))
    plain[0].weight.requires_grad_(False)
    fast, inputs = copy.deepcopy(plain), torch.randn(2, rows, 256, requires_grad=True)
    products.reroute_linear_layers(fast)

    def results(model):
        outputs = model(inputs)
        trained = [inputs, *(parameter for parameter in model.parameters() if parameter.requires_grad)]
        return outputs, torch.autograd.grad(outputs.sin().sum(), trained)

    assert (fast(inputs).grad_fn.name() == "_LinearBackward") == rerouted
    assert_close(results(fast), results(plain), atol=1e-4, rtol=1e-4)
