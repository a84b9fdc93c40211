"""`allocation: auto`, through `rljob plan`."""

import itertools
import json
import re
from typing import NamedTuple

import pytest
import yaml

from rljob.commands.plan import plan as plan_command
from rljob_api.errors import ManifestError
from rljob_api.hardware import find_gpu
from rljob_api.model_fit import check_replica
from rljob_api.plan import make_plan
from rljob_api.validation import parse_spec
from tests.support.manifests import grpo_with
from tests.support.published import PUBLISHED, _decoder

MODELS = PUBLISHED | {
    "Qwen2-7B": _decoder("qwen2", 3584, 28, 28, 4, 18944, 152064),
    "Qwen3-8B": _decoder("qwen3", 4096, 36, 32, 8, 12288, 151936, head_dim=128),
    "Qwen2.5-14B": _decoder("qwen2", 5120, 48, 40, 8, 13824, 152064),
    "Qwen2.5-32B": _decoder("qwen2", 5120, 64, 40, 8, 27648, 152064),
    "Qwen2-72B": _decoder("qwen2", 8192, 80, 64, 8, 29568, 152064),
    "Qwen3-235B-A22B": _decoder("qwen3_moe", 4096, 94, 64, 4, 12288, 151936, head_dim=128)
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1536},
}


class Recipe(NamedTuple):
    model: str
    billions: float
    gpu: str
    devices: int
    prompts: int
    samples: int
    prompt_tokens: int
    new_tokens: int
    updates: int
    more: tuple[str, ...] = ("algorithm.klCoefficient=0.001",)

    @property
    def overrides(self):
        sizes = f"batchSize={self.prompts}", f"algorithm.samplesPerPrompt={self.samples}"
        lengths = f"data.maxTokens={self.prompt_tokens}", f"sampling.maxNewTokens={self.new_tokens}"
        return *sizes, *lengths, f"algorithm.miniBatches={self.updates}", "generation.backend=vllm", *self.more


SFT = ("algorithm={name: sft}", "rewards=[]")
STALE = ("algorithm.maxStaleness=1",)
KL = "algorithm.klCoefficient=0.001"
LORA = (KL, "models.actor.lora.rank=32")
# For the recipes that fit only because they keep the optimizer in host memory.
OFFLOAD = (
    "models.actor.backend=deepspeed",
    "models.actor.backendOptions={zero_optimization: {stage: 3, offload_optimizer: {device: cpu}}}",
)
# Scripts under examples/ of verl at b178a3cd. The mixtures' device counts are rows of its docs/perf/dpsk.md.
# The first two name no GPU, and are given 80 GiB.
RECIPES = {
    "run_qwen2-7b_math": Recipe("Qwen2-7B", 7.6, "H100", 8, 1024, 5, 1024, 1024, 4),
    "run_qwen3-8b": Recipe("Qwen3-8B", 8.2, "H100", 8, 1024, 5, 512, 1024, 4),
    "qwen2_14b_grpo_4_h800": Recipe("Qwen2.5-14B", 14.8, "H800", 4, 1024, 5, 1024, 1024, 4, (KL, *OFFLOAD)),
    "run_qwen3moe-30b_megatron_96gb": Recipe("Qwen3-30B-A3B", 30.5, "H20", 16, 512, 16, 2048, 8192, 4, ()),
    "qwen2_32B_grpo_8_h20": Recipe("Qwen2.5-32B", 32.8, "H20", 8, 512, 5, 2048, 6144, 2, (KL, *OFFLOAD)),
    "qwen2-70b_grpo_32_h800": Recipe("Qwen2-72B", 72.7, "H800", 32, 1024, 5, 512, 512, 4),
    "qwen2-72b_grpo-lora_8_h100": Recipe("Qwen2-72B", 72.7, "H100", 8, 176, 5, 512, 1024, 1, LORA),
    "run_qwen3-235b_megatron_96gb": Recipe("Qwen3-235B-A22B", 235, "H20", 128, 32, 8, 2048, 9632, 2),
}


@pytest.fixture
def plan(tmp_path, capsys):
    def plan(model, *overrides, as_json=True, **options):
        (tmp_path / "job.yaml").write_text(yaml.safe_dump(grpo_with(*overrides)))
        (tmp_path / "config.json").write_text(json.dumps(MODELS.get(model)))
        config = tmp_path / "config.json" if model else None
        plan_command(tmp_path / "job.yaml", as_json=as_json, model_config=config, **options)
        printed = capsys.readouterr().out
        return json.loads(printed) if as_json else printed

    return plan


def auto(devices):
    return "allocation=auto", f"devices={devices}"


def written_out(option):
    return (
        f"allocation='{option['allocation']}'",
        f"models.actor.activationCheckpointing={option['activationCheckpointing']}",
        f"maxTokensPerMicroBatch={option['maxTokensPerMicroBatch']}",
    )


@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_it_fits_the_devices_of_a_published_recipe(plan, recipe):
    chosen = plan(recipe.model, *auto(recipe.devices), *recipe.overrides, gpu=recipe.gpu)
    found = plan(recipe.model, *written_out(chosen["options"][0]), *recipe.overrides, gpu=recipe.gpu)
    assert found | {"options": chosen["options"]} == chosen
    assert found["trainerDevices"] + found["generationDevices"] == recipe.devices
    assert found["replicas"][0]["parameters"] == pytest.approx(recipe.billions * 1e9, rel=0.01)
    assert max(found["memoryBytes"].values()) <= find_gpu(recipe.gpu).memory and found["warnings"] == []
    assert found["cacheRoomTokens"] >= recipe.prompt_tokens + recipe.new_tokens
    if len(recipe.more) < 2:  # all weights are trained on the devices: 16 bytes and more for each
        assert found["memoryBytes"]["trainer"] * found["trainerDevices"] > 16e9 * recipe.billions


def test_it_prints_the_choice_the_next_best_and_why(plan):
    text = plan("Qwen3-32B", *auto(16), "generation.backend=vllm", as_json=False)
    assert re.search(r"Allocation: .*micro-batches of \d+ tokens, for each H100 with 80 GiB\.", text)
    assert re.search(r"A step: about [\d.]+ s, .* s computing, .* s generating", text)
    assert re.search(r" s +chosen\n.* s +([\d.e-]+ s more \w+|about as fast)", text)


def test_if_nothing_fits_it_says_how_many_devices_would(plan):
    job = "Qwen3-32B", "generation.backend=vllm"
    with pytest.raises(ManifestError, match=r"no allocation of 4 fits .* H100 with 40 GiB\. \d+ devices") as raised:
        plan(*job, *auto(4), device_memory=40)
    enough = int(re.search(r"(\d+) devices would", str(raised.value))[1])
    assert plan(*job, *auto(enough), device_memory=40)["warnings"] == []
    with pytest.raises(ManifestError, match=f"{enough} devices would"):
        plan(*job, *auto(enough - 8), device_memory=40)


def test_less_memory_costs_smaller_micro_batches_and_then_checkpointing(plan):
    job = "Llama-3.1-8B", *auto(1), "models.actor.lora={}", "data.maxTokens=2048", "batchSize=64", *SFT
    roomy, tighter, tight = (plan(*job, device_memory=gib)["options"][0] for gib in (200, 45, 25))
    assert roomy["maxTokensPerMicroBatch"] > tighter["maxTokensPerMicroBatch"]
    assert [each["activationCheckpointing"] for each in (roomy, tighter, tight)] == [False, False, True]
    assert roomy["stepSeconds"] <= tighter["stepSeconds"] < tight["stepSeconds"]


def test_what_is_written_stays(plan):
    written = "models.actor.activationCheckpointing=true", "maxTokensPerMicroBatch=777"
    options = plan("Qwen2.5-0.5B", *auto(2), *written)["options"]
    assert {(each["activationCheckpointing"], each["maxTokensPerMicroBatch"]) for each in options} == {(True, 777)}


def test_longer_completions_get_more_of_the_devices(plan):
    job = "Qwen2-7B", *auto(12), "generation.backend=vllm", "algorithm.maxStaleness=2", "batchSize=512"
    short, long = (plan(*job, f"sampling.maxNewTokens={tokens}")["generationDevices"] for tokens in (64, 16384))
    assert 0 < short < long < 12


def test_the_first_fleet_is_within_the_limits_of_autoscale(plan):
    job = "Qwen2.5-0.5B", *auto(8), *STALE, "sampling.maxNewTokens=8192", "generation.autoscale={maxReplicas: 2}"
    chosen = plan(*job)
    assert chosen["generationReplicas"] <= 2 and chosen["trainerDevices"] + chosen["generationDevices"] == 8
    assert "and keeps 1 to 2: " in plan(*job, as_json=False)


def test_a_trainer_may_be_smaller_than_a_machine_among_many(plan):
    assert plan("Qwen2.5-0.5B", *auto(16), "models.actor.backend=hf")["allocation"].endswith("+d1m1p1")


def test_a_device_too_many_is_left_unused(plan):
    assert plan("Qwen3-30B-A3B", *auto(17), *SFT)["trainerDevices"] == 16


def test_a_written_micro_batch_that_keeps_all_from_fitting_is_named(plan):
    with pytest.raises(ManifestError, match=r"with no maxTokensPerMicroBatch, lora, a lower data\.maxTokens or"):
        plan("Qwen2.5-0.5B", *auto(1), "maxTokensPerMicroBatch=4000000", *SFT)


def test_the_profiles_name_gives_the_hardware(plan):
    a100, h200 = (plan("Qwen2-7B", *auto(8), f"profile={name}")["options"][0] for name in ("eu-a100", "h200"))
    assert (a100["hardware"], h200["hardware"]) == ("A100 with 80 GiB", "H200 with 140 GiB")
    assert a100["stepSeconds"] > 1.5 * h200["stepSeconds"]


def test_a_model_that_may_be_shown_images_is_not_split(plan):
    options = plan("gemma-3-4b", *auto(4))["options"]
    assert options and not any(re.search(r"[mpc][2-9]", each["allocation"]) for each in options)


def test_without_the_models_config_the_choice_is_left_to_the_job(plan):
    assert "on 8 devices\n\nThe job chooses its allocation at its first start." in plan(None, *auto(8), as_json=False)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["allocation=auto"], "spec.devices: allocation: auto needs it"),
        (["devices=4"], "spec.devices: only allocation: auto takes it"),
        (["devices=4", "allocation=Auto"], "this is `Auto`"),
        ([*auto(4), *STALE, "generation.autoscale={minReplicas: 4, maxReplicas: 8}"], "starts with 4 to 8 servers"),
        ([*auto(1), "algorithm.maxStaleness=1"], "needs a generation server beside its trainer. Set 2"),
        ([*auto(4), "generation.replicas=2"], "auto chooses the number of servers"),
        ([*auto(4), "generation.autoscale={maxReplicas: 2}"], "auto may choose none"),
        ([*auto(4), "generation.profile=l4"], "takes all devices to be alike"),
        ([*auto(4), "models.actor.backend=hf", *SFT], "hf runs on one device"),
    ],
)
def test_what_cannot_be_chosen_is_refused(plan, overrides, message):
    with pytest.raises(ManifestError, match=message):
        plan("Qwen2.5-0.5B", *overrides)


@pytest.mark.parametrize("model", ["Qwen2-7B", "Qwen3-30B-A3B", "Mixtral-8x7B", "gpt-oss-20b"])
def test_a_layout_that_a_refusal_suggests_is_not_refused(model):
    def suggestion(allocation):
        spec = parse_spec(grpo_with(f"allocation=hf.d1+{allocation}")["spec"])
        try:
            check_replica(spec, make_plan(spec).replicas[0], MODELS[model])
        except ManifestError as error:
            return str(error)
        return None

    suggested = set()
    for m, p, c, e in itertools.product((1, 2, 3), (1, 5), (1, 3, 6, 8), (1, 2, 3, 6)):
        if c % e == 0:
            suggested.update(re.findall(r"give it (\w+)", suggestion(f"m{m}p{p}c{c}e{e}") or ""))
    assert suggested and [suggestion(layout) for layout in suggested] == [None] * len(suggested)
