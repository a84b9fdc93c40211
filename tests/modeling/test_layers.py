"""All that a CPU trainer does to a model, together, against transformers' own forward and autograd."""

import weakref

import pytest
import torch
from torch.testing import assert_close

from rljob_api.dimensions import FUSED
from rljob_worker.core.batch import Batch
from rljob_worker.modeling import head
from rljob_worker.modeling.cpu.products import reroute_linear_layers
from rljob_worker.modeling.cpu.recompute import cheap_results_recomputed
from rljob_worker.modeling.layers import fuse_layers
from rljob_worker.modeling.packing import pack
from tests.modeling.networks import network_of
from tests.support.tiny import DENSE, VOCABULARY, plain_logprobs, plain_model, random_groups, shake, tiny_model

GROUPS = random_groups([(7, 5, 1, 9), (1, 4), (4, 3, 8)])
SOME_WINDOWS = {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}
VARIANTS = [
    *((architecture, {}) for architecture in DENSE),
    ("llama", {"tied": False, "attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.1}),
    ("llama", {"pad_token_id": GROUPS[0][0].ids[0]}),  # whose embedding is not trained
    ("llama", {"hidden_act": "gelu"}),
    ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 100.0}}),
    ("mistral", {"sliding_window": 4}),
    ("qwen2", SOME_WINDOWS),
    ("qwen3", SOME_WINDOWS),
]


def tuned(folder):
    network = network_of(folder)
    fuse_layers(network.model)
    reroute_linear_layers(network.model)
    return network


@pytest.mark.parametrize("frozen", ["nothing", "down_proj"])
@pytest.mark.parametrize(("architecture", "settings"), VARIANTS)
def test_logprobs_and_gradients_equal_the_plain_ones(tmp_path, monkeypatch, architecture, settings, frozen):
    monkeypatch.setattr(head, "CHUNK_LOGITS", 8 * VOCABULARY)
    plain, network = plain_model(shake(tiny_model(tmp_path, architecture, **settings))), tuned(tmp_path)
    for name, weight in (*plain.named_parameters(), *network.named_parameters()):
        weight.requires_grad_(frozen not in name)
    for group in GROUPS:
        expected = torch.cat([plain_logprobs(plain, sequence) for sequence in group])
        with cheap_results_recomputed():
            actual = network(pack(Batch.of([group]), "language")).logprobs
        with torch.no_grad():
            assert_close(network(pack(Batch.of([group]), "language")).logprobs, expected, atol=1e-5, rtol=1e-5)
        assert_close(actual, expected, atol=1e-5, rtol=1e-5)
        (actual.sin().sum() + expected.sin().sum()).backward()

    gradients = ({name: weight.grad for name, weight in model.named_parameters()} for model in (network.model, plain))
    assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("architecture", "falls_back"), [("llama", False), ("gpt2", True)])
def test_the_log_says_which_model_keeps_its_own_layers(tmp_path, caplog, architecture, falls_back):
    with caplog.at_level("INFO", "rljob_worker"):
        tuned(tiny_model(tmp_path, architecture))
    assert (f"This {architecture} model keeps transformers' own layers" in caplog.text) == falls_back


@pytest.mark.parametrize("architecture", FUSED)
def test_what_goes_into_the_feed_forward_projections_is_not_kept(tmp_path, architecture):
    network, storages = tuned(tiny_model(tmp_path, architecture)), []
    for projection in (mlp := network.model.model.layers[0].mlp).up_proj, mlp.down_proj:
        projection.register_forward_pre_hook(lambda _, ins: storages.append(weakref.ref(ins[0].untyped_storage())))
    with cheap_results_recomputed():
        logprobs = network(pack(Batch.of(GROUPS), "language")).logprobs
    assert logprobs.requires_grad and [storage() for storage in storages] == [None, None]
