import json
import subprocess
import sys

import pytest
import yaml

from rljob_api.allocation import Layout
from rljob_api.errors import ManifestError
from rljob_api.plan import make_plan
from rljob_api.validation import parse_job
from tests.support.manifests import grpo_with, rljob


def plan_of(*overrides):
    return make_plan(parse_job(grpo_with(*overrides)).spec)


def replicas_of(*overrides):
    return {replica.name: replica for replica in plan_of(*overrides).replicas}


def test_by_default_one_device_trains_and_generates_with_no_reference():
    plan = plan_of()
    assert (plan.trainer_devices, plan.trainer_pods, plan.generation_replicas, plan.generation_devices) == (1, 1, 0, 0)
    assert [(replica.name, replica.backend, replica.calls) for replica in plan.replicas] == [
        ("actor", "hf", ("actor_train", "actor_inf"))
    ]


def test_a_call_with_another_layout_gets_a_replica_that_is_refreshed():
    replicas = replicas_of("algorithm.name=ppo", "allocation=critic_inf:d4,*:d2m2")
    assert replicas["critic"].calls == ("critic_train",)
    assert (replicas["critic_inf"].layout, replicas["critic_inf"].refreshed_from) == (Layout(4), "critic")
    assert replicas["actor"].calls == ("actor_train", "actor_inf")
    assert {replica.backend for replica in replicas.values()} == {"fsdp"}


def test_models_that_are_never_trained_are_offloaded():
    replicas = replicas_of("algorithm.klCoefficient=0.1", "rewards=[{type: model, name: judge, path: a/b}]")
    assert {name: (replica.trained, replica.offloaded) for name, replica in replicas.items()} == {
        "actor": (True, False),
        "reference": (False, True),
        "reward/judge": (False, True),
    }


def test_the_reference_and_critic_start_from_the_actor_unless_named():
    replicas = replicas_of(
        "algorithm={name: ppo, klCoefficient: 0.1}",
        "models.actor.revision=abc",
        "models.reference.path=other/model",
        "models.critic.optimizer.learningRate=0.5",
    )
    critic, reference = replicas["critic"].model, replicas["reference"].model
    assert (critic.path, critic.revision, critic.optimizer.learning_rate) == ("some/model", "abc", 0.5)
    assert (reference.path, reference.revision) == ("other/model", None)


def test_a_lora_actor_is_its_own_reference():
    assert replicas_of("algorithm.klCoefficient=0.1", "models.actor.lora={}")["reference"].adapters_off == "actor"


def test_the_built_in_generator_folds_p_into_d():
    assert plan_of("allocation=d2m2p2").generation.layout == Layout(4, 2)
    assert plan_of("allocation=hf.d2p2+d1").generation_replicas == 4
    assert plan_of("allocation=vllm.d2p2+d1").generation_replicas == 2


def test_replicas_overrides_the_allocations_d():
    plan = plan_of("allocation=vllm.d4m2+d1", "generation.replicas=3")
    assert (plan.generation_replicas, plan.generation_devices) == (3, 6)


@pytest.mark.parametrize(
    ("allocation", "chosen", "pods", "each"),
    [
        ("d4", None, 1, 4),
        ("d16", None, 2, 8),
        ("d12", None, 2, 6),
        ("d3m4", None, 3, 4),
        ("d2m2", 2, 2, 2),
        ("d2", 8, 1, 2),
    ],
)
def test_ranks_map_to_pods(allocation, chosen, pods, each):
    plan = plan_of(f"allocation={allocation}", f"trainer.devicesPerPod={chosen or 'null'}")
    assert (plan.trainer_pods, plan.devices_per_pod) == (pods, each)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["allocation=d2m4", "trainer.devicesPerPod=2"], "spec.trainer.devicesPerPod: .* Use one of: 4, 8"),
        (["allocation=d2", "models.actor.backend=hf"], "spec.models.actor.backend: .*fsdp"),
        (["allocation=vllm:d1+fsdp:d2", "models.actor.backend=mock"], "is mock, but spec.allocation says fsdp"),
        (["allocation=vllm.d1+d1", "generation.backend=sglang"], "is sglang, but spec.allocation says vllm"),
        (["generation.replicas=2"], "spec.generation.replicas: it needs generation servers"),
        (["algorithm.maxStaleness=1"], "spec.algorithm.maxStaleness: it needs generation servers"),
        (["algorithm.name=sft", "rewards=null", "allocation=hf.d1+d1"], "sft does not generate"),
    ],
)
def test_parts_that_do_not_fit_together_are_refused(overrides, message):
    with pytest.raises(ManifestError, match=message):
        plan_of(*overrides)


@pytest.fixture
def manifest(tmp_path):
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(grpo_with("allocation=vllm.d4m2+d8m2")))
    return tmp_path / "job.yaml"


def test_the_command_prints_the_plan(manifest):
    shown = json.loads(rljob("plan", manifest, "--json").stdout)
    expected = {"trainerDevices": 16, "trainerPods": 2, "generationReplicas": 4, "generationDevices": 8}
    assert shown.items() >= expected.items()

    text = " ".join(rljob("plan", manifest, "--set", "algorithm.klCoefficient=0.1").stdout.split())
    for line in ("trainer 1 8 rank 8-15", "generation 0-3 2 each vllm server", "ref_inf frozen, offloaded"):
        assert line in text


def test_the_command_exits_2_on_a_bad_manifest_without_a_traceback(manifest):
    result = rljob("plan", manifest, "--set", "stepz=3")
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr == f"error: {manifest}: spec.stepz: unknown field. Did you mean `steps`?\n"


def test_the_command_warns_of_files_that_are_not_here(manifest):
    result = rljob("plan", manifest, "--set", "data.train[0].path=gone.jsonl", "--set", "models.actor.path=./gone")
    assert result.returncode == 0
    assert "warning: spec.data.train[0].path: `gone.jsonl` does not exist" in result.stdout
    assert "warning: spec.models.actor.path: `./gone` does not exist" in result.stdout


def test_the_command_refuses_a_layout_that_does_not_divide_a_local_model(manifest):
    config = {"model_type": "llama", "num_attention_heads": 9, "num_key_value_heads": 3, "num_hidden_layers": 30}
    (manifest.parent / "model").mkdir()
    (manifest.parent / "model/config.json").write_text(json.dumps(config))
    result = rljob("plan", manifest, "--set", "models.actor.path=model")
    assert result.returncode == 2
    assert "heads" in result.stderr


def test_the_command_imports_nothing_heavy(manifest):
    command = [sys.executable, "-X", "importtime", "-m", "rljob", "plan", manifest]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "rljob_api.plan" in imported
    assert not imported & {"torch", "transformers", "kubernetes", "aiohttp"}
