"""Computing cheap activations again changes no gradient, and keeps less."""

import weakref
from contextlib import nullcontext

import pytest
import torch

from rljob_worker.core.batch import Batch
from rljob_worker.modeling.cpu.recompute import cheap_results_recomputed
from rljob_worker.modeling.packing import pack
from tests.modeling.networks import network_of
from tests.support.tiny import DENSE, random_groups, tiny_model


@pytest.mark.parametrize("frozen", ["nothing", "norm"])
@pytest.mark.parametrize("architecture", DENSE)
def test_the_gradients_are_identical(tmp_path, architecture, frozen):
    network = network_of(tiny_model(tmp_path, architecture))
    trained = [
        weight for name, weight in network.named_parameters() if weight.requires_grad_(frozen not in name).requires_grad
    ]

    def gradients(context):
        with context:
            loss = network(pack(Batch.of(random_groups([(7, 5, 9), (3, 4)])), "language")).logprobs.square().sum()
        return torch.autograd.grad(loss, trained)

    torch.testing.assert_close(gradients(cheap_results_recomputed()), gradients(nullcontext()), rtol=0, atol=0)


@pytest.mark.parametrize(("context", "kept"), [(nullcontext, True), (cheap_results_recomputed, False)])
def test_a_gated_activation_is_not_kept(tmp_path, context, kept):
    mlp, storages = network_of(tiny_model(tmp_path)).model.model.layers[0].mlp, []
    mlp.act_fn.register_forward_hook(lambda _, __, output: storages.append(weakref.ref(output.untyped_storage())))
    with context():
        output = mlp(torch.ones(3, 32))
    assert output.requires_grad and (storages[0]() is not None) == kept
