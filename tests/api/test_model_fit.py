"""`rljob plan` refuses what cannot run with a model's config.json."""

import json

import pytest
import yaml

from rljob.commands.plan import plan as plan_command
from rljob_api.errors import ManifestError
from rljob_api.plan import make_plan
from rljob_api.validation import parse_spec
from tests.support.manifests import grpo_with
from tests.support.tiny import VOCABULARY, tiny_tokenizer

QWEN = {
    "model_type": "qwen3",
    "hidden_size": 256,
    "num_hidden_layers": 6,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "intermediate_size": 512,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 1024,
}
MIXTURE = {"model_type": "qwen3_moe", "num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
DYNAMIC = {"rope_scaling": {"type": "dynamic"}}
REPLAY, BALANCE = "algorithm.routingReplay=true", "models.actor.balancingCoefficient=0.01"


@pytest.fixture(params=["--model-config", "a folder"])
def plan(request, tmp_path, capsys):
    """Gives the warnings."""
    folder, is_local = tmp_path / "model", request.param == "a folder"
    tiny_tokenizer().save_pretrained(folder)

    def plan(config, *overrides):
        (folder / "config.json").write_text(json.dumps(QWEN | config))
        job = grpo_with(*overrides, *(["models.actor.path=./model"] if is_local else []))
        (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
        plan_command(tmp_path / "job.yaml", as_json=True, model_config=None if is_local else folder / "config.json")
        return json.loads(capsys.readouterr().out)["warnings"]

    return plan


@pytest.mark.parametrize(
    ("config", "overrides", "message"),
    [
        ({}, ["allocation=hf.d1+m8"], r"actor: its num_key_value_heads is 4.*set m to one of: 1, 2, 4\."),
        ({}, ["allocation=hf.m8+d1"], r"as it generates: its num_key_value_heads is 4.*one of: 1, 2, 4\."),
        ({}, ["allocation=actor_gen:m8,*:d8"], "as it generates: its num_key_value_heads is 4"),
        ({}, ["allocation=vllm.m32+d1"], r"num_attention_heads is 16.*one of: 1, 2, 4, 8, 16\."),
        ({}, ["allocation=vllm.p8+d1"], "number of layers is 6"),
        ({}, ["algorithm.name=ppo", "allocation=critic_train:p4,*:d4"], "critic: its number of layers is 6"),
        ({"model_type": "mixtral"}, ["allocation=megatron:d2"], "megatron runs .* and this is mixtral. Use fsdp"),
        ({"attention_bias": True}, ["allocation=megatron:d2"], "without attention_bias"),
        ({"rope_scaling": {"type": "dynamic"}}, ["allocation=megatron:d2"], "scale with the length"),
        (DYNAMIC, ["allocation=m2"], "built-in generator cannot split a qwen3 model"),
        ({}, ["allocation=c8m4"], r"16 attention heads, which c·m in d1m4p1c8 does not divide.*give it d2m4p1c4\."),
        (DYNAMIC, ["allocation=d2c2"], r"cannot be split by c, since it does not run packed.*give it d4m1p1\."),
        ({}, ["allocation=c2e2"], r"cannot be split by e, having no experts.*give it d1m1p1c2\."),
        (MIXTURE, ["allocation=d4e4"], r"6 experts, which e in d4m1p1e4 does not divide.*give it d4m1p1e2\."),
        ({}, ["allocation=megatron:c2"], "megatron has no context parallelism. Use fsdp, or d2m1p1 in place"),
        (MIXTURE, ["allocation=deepspeed:d2e2"], "deepspeed has no expert parallelism. Use fsdp, or d2m1p1 in place"),
        ({}, [REPLAY], "routingReplay: this qwen3 model has no experts"),
        ({}, [BALANCE], "actor.balancingCoefficient: this qwen3 model has no experts"),
        (MIXTURE | DYNAMIC, [REPLAY], "routingReplay: RLJob cannot follow this qwen3_moe model's choice"),
        (MIXTURE, [REPLAY, "allocation=megatron:d2"], "routingReplay: megatron cannot replay. Use fsdp"),
        (MIXTURE, [BALANCE, "allocation=megatron:d2"], "balancingCoefficient: megatron has no such loss"),
        (MIXTURE, [BALANCE, "allocation=c2p2e2"], "balancingCoefficient: it needs .* Use d4m1p1e2, or remove it"),
        ({}, ["models.actor.freezeVision=true"], "freezeVision: a qwen3 model has no vision tower"),
        ({"model_type": "gpt2"}, ["allocation=hf.d1+m2"], "gpt2 model cannot be split by m"),
        ({"model_type": "opt"}, ["allocation=p2"], "opt model cannot be split by p"),
        ({"model_type": "distilbert"}, [], "no causal language model"),
        ({"model_type": "codegen"}, ["algorithm.name=ppo"], "critic: transformers has no classifier for a codegen"),
        ({"quantization_config": {"bits": 4}}, [], "its weights are quantized"),
        ({}, ["sampling.maxNewTokens=1023"], "maxNewTokens: 1023 leaves no room .* context of 1024"),
        ({"text_config": QWEN | {"max_position_embeddings": 64}}, [], "maxNewTokens: 256 leaves no room"),
        ({"vocab_size": 200}, [], "the tokenizer has 264 tokens, but the model has embeddings for only 200"),
    ],
)
def test_what_cannot_run_is_refused(plan, config, overrides, message):
    with pytest.raises(ManifestError, match=message):
        plan(config, *overrides)


@pytest.mark.parametrize(
    "overrides",
    [
        ["allocation=m2"],
        ["allocation=vllm.m8p4+megatron:m4p3"],  # vLLM copies key heads, and cuts layers unevenly
        ["allocation=ref_inf:m8,*:d8", "algorithm.klCoefficient=0.1"],  # a frozen model then runs as d8
        ["sampling.maxNewTokens=1022"],
        ["rewards=[{type: model, path: not/here}]"],
    ],
)
def test_what_can_run_is_accepted(plan, overrides):
    assert plan({}, *overrides) == []


@pytest.mark.parametrize(
    "overrides",
    [
        ["allocation=d2c8m2e2", REPLAY],  # more ranks along c than key heads
        ["allocation=d6e3", REPLAY, BALANCE],
        ["allocation=megatron:d2e2"],
    ],
)
def test_what_a_mixture_can_run_is_accepted(plan, overrides):
    assert plan(MIXTURE, *overrides) == []


def test_an_algorithm_that_does_not_generate_has_nothing_to_replay():
    spec = {
        "algorithm": {"name": "own:Algorithm", "calls": ["actor_train"], "routingReplay": True},
        "models": {"actor": {"path": "some/model"}},
        "data": {"train": [{"path": "rows.jsonl"}]},
    }
    with pytest.raises(ManifestError, match="routingReplay: own:Algorithm does not generate"):
        make_plan(parse_spec(spec))


def test_what_cannot_be_told_is_a_warning(plan):
    assert "rehearsal=true" in plan({"model_type": "of_next_year"}, "allocation=hf.d1+m2")[0]
    assert "trustRemoteCode" in plan({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}})[0]
    assert "needs NVIDIA GPUs" in plan({}, "allocation=megatron:d2", "accelerator=cpu")[0]


def test_a_later_job_is_checked_with_the_model_that_the_first_starts_from(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN))
    later = grpo_with("metadata.name=later", "models.actor={fromJob: job}", "allocation=m8")
    (tmp_path / "job.yaml").write_text(yaml.safe_dump_all([grpo_with("models.actor.path=."), later]))
    with pytest.raises(ManifestError, match="num_key_value_heads is 4"):
        plan_command(tmp_path / "job.yaml")
