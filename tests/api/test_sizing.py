import copy
import json

import pytest
import torch
import transformers
import yaml

from rljob_api.dimensions import Dimensions
from rljob_api.memory import (
    cache_room,
    checkpoint_bytes,
    estimate_memory,
    host_bytes,
    keeps_whole,
    memory_parts,
    micro_batch_tokens,
    most_states,
)
from rljob_api.plan import make_plan
from rljob_api.validation import parse_job
from tests.support.jobs import run_job
from tests.support.manifests import grpo_with, rljob
from tests.support.published import PUBLISHED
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


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_models_weights_are_counted_as_transformers_builds_them(name):
    config = transformers.AutoConfig.for_model(**copy.deepcopy(PUBLISHED[name]))
    sees = "vision_config" in PUBLISHED[name]
    with torch.device("meta"):
        kind = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
        model = kind.from_config(config)
    active = model.num_parameters()
    for path, weight in model.named_parameters():
        if ".experts." in path:
            active -= weight.numel() * (1 - config.get_text_config().num_experts_per_tok / len(weight))
        elif any(part in path for part in ("vision", "visual", "connector", "projector")):
            active -= weight.numel()
    # The plan reads the file, and the worker what transformers makes of it.
    for sizes in map(Dimensions.read, (PUBLISHED[name], config.to_dict())):
        assert sizes.parameters == pytest.approx(model.num_parameters(), rel=1e-3)
        assert sizes.active_parameters == pytest.approx(active, rel=1e-3)


def test_operations_are_those_of_the_chosen_experts():
    sizes = Dimensions.read(PUBLISHED["Mixtral-8x7B"])
    as_dense = Dimensions.read(SEVEN_B | {"intermediate_size": 2 * 14336})
    assert sizes.operations(900, 5000, 300) == pytest.approx(as_dense.operations(900, 5000, 300), rel=1e-3)


def test_only_layers_with_attention_cache_tokens_and_the_others_hold_a_state():
    hybrid, latent = (Dimensions.read(PUBLISHED[name]) for name in ("Qwen3.5-9B", "DeepSeek-V3"))
    assert (hybrid.cached_per_token, hybrid.state_per_sequence) == (8 * 2 * 4 * 256, 24 * (32 * 128 * 128 + 8192 * 4))
    assert (latent.cached_per_token, latent.served_per_token) == (61 * 2 * 128 * 192, 61 * (512 + 64))
    assert [most_states(each, 80 * GIB) for each in (hybrid, latent)] == [20 * GIB // (51 << 20), None]


@pytest.mark.parametrize("odd", [None, "x", -1, [], {}, [[]], 1.5, 10**9], ids=repr)
def test_no_value_in_a_config_breaks_the_count(odd):
    for config in (PUBLISHED["DeepSeek-V3"], PUBLISHED["granite-4.0-h-tiny"], PUBLISHED["SmolVLM-256M"]):
        for name in config:
            sizes = Dimensions.read(config | {name: odd})
            assert sizes is None or sizes.parameters > 0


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
    assert micro_batch_tokens(*planned(config=PUBLISHED["Mixtral-8x7B"]), None) == 2048


def test_a_sequence_that_is_longer_than_the_micro_batch_counts_whole():
    long = ("allocation=vllm.d1+d8", "data.maxTokens=2000", "sampling.maxNewTokens=30000")
    assert trainer_gib(*long) == trainer_gib(*long, "maxTokensPerMicroBatch=32000") > 150


def parts_of(allocation, *overrides, config=SEVEN_B):
    job = planned(f"allocation=vllm.d1+{allocation}", "maxTokensPerMicroBatch=2048", *overrides, config=config)
    return memory_parts(*job, 80 * GIB)["trainer"]


def test_c_shards_weights_as_d_does_and_splits_a_long_sequence():
    assert parts_of("d2c4") == parts_of("d8")
    whole, split = (parts_of(each, "data.maxTokens=2000", "sampling.maxNewTokens=30000") for each in ("d8", "d2c4"))
    assert whole["activations"] == 4 * split["activations"]


def test_with_e_a_rank_gathers_only_its_own_experts():
    whole, split = (parts_of(each, config=PUBLISHED["Mixtral-8x7B"]) for each in ("d8", "d8e4"))
    experts_of_a_layer = 8 * 3 * 4096 * 14336
    assert whole["gathered"] - split["gathered"] == 2 * 2 * experts_of_a_layer * 3 / 4
    assert (whole["weights"], whole["optimizer"]) == (split["weights"], split["optimizer"])


def test_the_caches_room_is_what_the_rest_leaves():
    weights, token = 2 * Dimensions.read(SEVEN_B).parameters, 2 * 32 * 1024 * 2

    def room(*overrides):
        return cache_room(*planned(*overrides), 80 * GIB)

    alone, tokens = room("allocation=vllm.d1+d8")
    assert alone == pytest.approx(80 * GIB - weights, abs=GIB) and tokens == alone // token
    assert alone - room("allocation=d8")[0] == pytest.approx(7 * weights / 8)  # 14 bytes a weight stay
    assert room("allocation=d8", "generation.backend=vllm")[0] == pytest.approx(32 * GIB - weights)
    assert room("allocation=d1") == (0, 0)


def test_the_host_holds_a_checkpoints_copy_and_the_offloaded_reference():
    def host(*overrides):
        return host_bytes(*planned(*overrides), 80 * GIB)["trainer"]

    count = Dimensions.read(SEVEN_B).parameters
    assert host("allocation=d8") - host("allocation=d16") == pytest.approx(12 * count / 2)
    with_reference, without = (host("allocation=d8", f"algorithm.klCoefficient={each}") for each in (0.1, 0))
    assert with_reference - without == pytest.approx(2 * count)


@pytest.mark.slow
@pytest.mark.parametrize("actor", [{}, {"lora": {"rank": 64}}], ids=["whole", "lora"])
def test_a_checkpoint_is_as_large_as_planned(tmp_path, actor):
    source = tiny_model(tmp_path / "input", hidden_size=256, head_dim=64, intermediate_size=1024)
    data = {"train": [{"path": "rows.jsonl"}]}
    (tmp_path / "rows.jsonl").write_text('{"prompt": "a", "completion": "b"}\n' * 32)
    job = {"algorithm": {"name": "sft"}, "models": {"actor": {"path": "./input", **actor}}, "data": data}
    job |= {"steps": 1, "checkpoint": {"everySteps": 1}}
    files = (run_job(job, tmp_path).folder / "checkpoints").rglob("*")
    plan = make_plan(parse_job({"metadata": {"name": "job"}, "spec": job}).spec)
    sizes = {"actor": Dimensions.read(json.loads((source / "config.json").read_text()))}
    assert checkpoint_bytes(plan, sizes) == pytest.approx(sum(file.stat().st_size for file in files), rel=0.05)


def test_the_command_shows_the_weights_and_what_the_memory_is_spent_on(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(PUBLISHED["DeepSeek-V3"]))
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(grpo_with("allocation=vllm.d2m8p4+d512")))
    text, as_json = (
        rljob("plan", "job.yaml", "--model-config", "config.json", *more, cwd=tmp_path).stdout
        for more in ((), ("--json",))
    )
    found = json.loads(as_json)
    assert "Weights: actor 671B, 37.6B active" in text
    assert {role: sum(parts.values()) for role, parts in found["memoryPartsBytes"].items()} == found["memoryBytes"]
    assert found["checkpointBytes"] == 12 * found["replicas"][0]["parameters"]
    (optimizer,) = (line.split() for line in text.splitlines() if line.startswith("optimizer"))
    assert optimizer == ["optimizer", f"{found['checkpointBytes'] / 512 / GIB:.1f}", "-"]
    assert f"{found['cacheRoomTokens']:,} tokens" in text
    assert f"{found['hostMemoryBytes']['trainer'] / GIB:.1f} GiB in each trainer pod" in text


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
