import json

import pytest
import yaml

from rljob_api.dimensions import Dimensions
from rljob_api.memory import estimate_memory, keeps_whole, micro_batch_tokens
from rljob_api.plan import make_plan
from rljob_api.validation import parse_job
from tests.support.manifests import grpo_with, rljob
from tests.support.tiny import plain_model, tiny_model

GIB = 1 << 30
SEVEN_B = {
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "intermediate_size": 14336,
    "vocab_size": 32000,
    "rms_norm_eps": 1e-5,
}


def trainer_gib(*overrides):
    spec = parse_job(grpo_with("maxTokensPerMicroBatch=2048", *overrides)).spec
    plan = make_plan(spec)
    sizes = {replica.name: Dimensions.read(SEVEN_B) for replica in plan.replicas}
    return estimate_memory(spec, plan, sizes, 80 * GIB)["trainer"] / GIB


@pytest.mark.parametrize(("architecture", "tied"), [("llama", True), ("qwen3", False), ("gpt2", True)])
def test_parameters_are_counted_from_the_config(tmp_path, architecture, tied):
    tiny_model(tmp_path, architecture, tied=tied, intermediate_size=128, max_position_embeddings=4)
    counted = Dimensions.read(json.loads((tmp_path / "config.json").read_text())).parameters
    assert counted == pytest.approx(plain_model(tmp_path).num_parameters(), rel=0.04)


def test_training_takes_18_bytes_a_parameter_which_sharding_divides():
    states = 18 * Dimensions.read(SEVEN_B).parameters / GIB
    assert trainer_gib("allocation=d4") - trainer_gib("allocation=d8") == pytest.approx(states / 8)
    assert states < trainer_gib() < states + 20


def test_what_saves_memory_lowers_the_estimate():
    zero = [
        trainer_gib("allocation=deepspeed:d8", f"models.actor.backendOptions.zero_optimization.stage={stage}")
        for stage in range(4)
    ]
    assert zero == sorted(set(zero), reverse=True)
    assert trainer_gib("models.actor.lora={}") < trainer_gib() / 3
    assert trainer_gib("models.actor.activationCheckpointing=true") < trainer_gib() - 5
    assert trainer_gib("algorithm.klCoefficient=0.1") == trainer_gib()  # the reference is offloaded


def planned(*overrides, config=SEVEN_B):
    spec = parse_job(grpo_with(*overrides)).spec
    plan = make_plan(spec)
    return spec, plan, {replica.name: Dimensions.read(config) for replica in plan.replicas}


def test_a_default_micro_batch_shrinks_to_fit_and_a_chosen_one_does_not():
    budgets = [micro_batch_tokens(*planned("allocation=d8"), gib * GIB) for gib in (200, 80, 40)]
    assert budgets[0] == 16384 > budgets[1] > budgets[2]
    assert all(estimate_memory(*planned("allocation=d8"), gib * GIB)["trainer"] < gib * GIB for gib in (80, 40))
    assert micro_batch_tokens(*planned("allocation=d8", "maxTokensPerMicroBatch=16384"), 40 * GIB) == 16384
    assert micro_batch_tokens(*planned(), None) == 768


def test_a_sequence_that_is_longer_than_the_micro_batch_counts_whole():
    long = ("allocation=vllm.d1+d8", "data.maxTokens=2000", "sampling.maxNewTokens=30000")
    assert trainer_gib(*long) == trainer_gib(*long, "maxTokensPerMicroBatch=32000") > 150


def test_only_a_small_model_stays_whole_between_micro_batches():
    def stays(*overrides, layers, gpu_bytes=80 * GIB):
        _, plan, sizes = planned("allocation=d8", *overrides, config=SEVEN_B | {"num_hidden_layers": layers})
        return keeps_whole(plan.replicas[0], sizes["actor"], gpu_bytes)

    assert stays(layers=4) and not stays(layers=32) and not stays(layers=4, gpu_bytes=None)
    assert not stays("models.actor.backendOptions.reshard_after_forward=true", layers=4)


def test_the_command_warns_of_what_cannot_fit(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SEVEN_B))
    (tmp_path / "job.yaml").write_text(
        yaml.safe_dump(grpo_with("allocation=vllm.d1+d1", "generation.stagingSize=10Gi"))
    )

    def plan(*arguments):
        return json.loads(rljob("plan", "job.yaml", "--json", *arguments, cwd=tmp_path).stdout)

    assert plan()["memoryBytes"] is None
    tight = plan("--model-config", "config.json")
    assert tight["stagingBytes"] == pytest.approx(2 * 2 * 7.24e9, rel=0.01)
    assert [warning.partition(":")[0] for warning in tight["warnings"]] == [
        "spec.allocation",
        "spec.generation.stagingSize",
    ]
    roomy = plan("--model-config", "config.json", "--device-memory", "400", "--set", "generation.stagingSize=28Gi")
    assert roomy["warnings"] == []
    assert (tight["microBatchTokens"], roomy["microBatchTokens"]) == (512, 16384)
