"""What `rljob plan` says about backends, before anything is loaded."""

import pytest

from rljob_api.allocation import Layout
from rljob_api.backends import check_backend, check_divisible, zero_stage
from rljob_api.errors import ManifestError
from rljob_api.spec.models import ModelSpec

D2, P2 = Layout(data=2), Layout(pipeline=2)
SMOLLM = {"num_attention_heads": 9, "num_key_value_heads": 3, "intermediate_size": 1536, "num_hidden_layers": 30}


def check(backend, layout=D2, **model):
    return check_backend("spec.models.actor", backend, layout, ModelSpec.model_validate(model))


def zero(**options):
    return {"backendOptions": {"zero_optimization": options}}


@pytest.mark.parametrize(
    ("backend", "layout", "model", "message"),
    [
        ("hf", D2, {}, "backend: hf runs on one device.*Use fsdp"),
        ("deepspeed", D2, {"lora": {}}, "lora: deepspeed does not train adapters"),
        ("fsdp", D2, {"backendOptions": {"reshard_after_foward": True}}, "Did you mean `reshard_after_forward`"),
        ("fsdp", D2, {"backendOptions": {"init_scale": 0}}, "init_scale: must be a whole number above 0"),
        ("mock", D2, {"backendOptions": {"fused": True}}, "It takes none"),
        ("deepspeed", D2, {"backendOptions": {"gradient_clipping": 1}}, "use optimizer.maxGradNorm"),
        ("deepspeed", D2, {"backendOptions": {"fp16": {"enabled": True}}}, "fp16.enabled"),
        ("deepspeed", D2, {"backendOptions": {"zero_optimization": 3}}, "must be a mapping"),
        ("deepspeed", D2, zero(stage=4), "stage: must be 0, 1, 2 or 3"),
        ("deepspeed", D2, zero(stage=2, offload_param={"device": "cpu"}), "needs ZeRO 3"),
        ("deepspeed", P2, zero(stage=3, offload_param={"device": "cpu"}), "runs at ZeRO 1"),
        ("deepspeed", D2, zero(stage=3, offload_param={"device": "nvme"}), "only host memory"),
        ("megatron", D2, zero(stage=3), "megatron has no ZeRO 3"),
        ("megatron", D2, zero(offload_optimizer={"device": "cpu"}), "To offload, use deepspeed"),
    ],
)
def test_what_a_backend_cannot_do_is_refused(backend, layout, model, message):
    with pytest.raises(ManifestError, match=f"^spec.models.actor.*{message}"):
        check(backend, layout, **model)


@pytest.mark.parametrize(
    ("backend", "layout", "asked"), [("deepspeed", P2, 2), ("deepspeed", P2, 3), ("megatron", D2, 2)]
)
def test_zero_drops_to_one_with_a_warning(backend, layout, asked):
    (warning,) = check(backend, layout, **zero(stage=asked))
    assert f"ZeRO {asked} becomes ZeRO 1" in warning
    assert zero_stage(backend, layout, zero(stage=asked)["backendOptions"]) == 1


def test_mock_says_that_it_ignores_the_dtype():
    assert "float32" in check("mock", dtype="bfloat16")[0]
    assert check("deepspeed", dtype="bfloat16", **zero(stage=3)) == []


@pytest.mark.parametrize(
    ("layout", "config", "message"),
    [
        (Layout(tensor=2), SMOLLM, "num_attention_heads is 9.*set m to one of: 1, 3\\."),
        (Layout(tensor=9), SMOLLM, "num_key_value_heads is 3"),
        (Layout(pipeline=4), SMOLLM, "layers is 30.*set p to one of: 1, 2, 3, 5, 6, 10, 15, 30\\."),
        (Layout(pipeline=4), {"text_config": {"n_layer": 6}}, "layers is 6"),
    ],
)
def test_heads_and_layers_must_divide(layout, config, message):
    check_divisible("spec.models.actor", Layout(7, 3, 2), config)
    with pytest.raises(ManifestError, match=message):
        check_divisible("spec.models.actor", layout, config)
