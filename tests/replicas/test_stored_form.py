"""vLLM and SGLang get the model's files back, whatever the trainer makes of them in memory."""

import pytest
import torch
from safetensors.torch import load_file

from rljob_worker.modeling.loading import named_weights
from rljob_worker.replicas.stored_form import for_servers
from rljob_worker.weights.publishing import spool
from rljob_worker.weights.shards import read_shards
from tests.replicas.test_export import ARCHITECTURES, vision_model
from tests.support.servers.running import server_spec
from tests.support.tiny import plain_model, tiny_model


def served(source, dtype=torch.float32, **actor):
    spec = server_spec("vllm.d1+d1", models={"actor": {"path": str(source), **actor}})
    weights = for_servers(spec, source, lambda: named_weights(plain_model(source)))
    (version := source.parent / "version").mkdir()
    spool(weights(), source, version, dtype)
    return dict(read_shards(version))


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_a_version_is_the_models_files_tensor_for_tensor(tmp_path, kind):
    source = tiny_model(tmp_path / "input", kind, **ARCHITECTURES[kind])
    torch.testing.assert_close(served(source), load_file(source / "model.safetensors"), rtol=0, atol=0)


def test_a_routers_bias_is_not_rounded(tmp_path):
    source = tiny_model(tmp_path / "input", "deepseek_v3", **ARCHITECTURES["deepseek_v3"])
    unrounded = [key for key, tensor in served(source, torch.bfloat16).items() if tensor.dtype == torch.float32]
    assert unrounded == ["model.layers.1.mlp.gate.e_score_correction_bias"]


@pytest.mark.parametrize("is_random", [False, True])
def test_a_job_without_images_sends_the_vision_tower_that_the_config_names(tmp_path, is_random):
    source = vision_model(tmp_path / "input")
    found, stored = served(source, torch.bfloat16, randomWeights=is_random), load_file(source / "model.safetensors")
    assert {key: tensor.shape for key, tensor in found.items()} == {key: tensor.shape for key, tensor in stored.items()}
    assert is_random or all(torch.equal(found[key], stored[key]) for key in stored)
    assert (tmp_path / "version" / "preprocessor_config.json").is_file()
