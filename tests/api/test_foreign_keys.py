"""A setting of TRL's or verl's is answered with our field for it."""

import pytest

from rljob_api.crd.schema import flat_schema
from rljob_api.errors import ManifestError
from rljob_api.spec import RLJobSpec
from rljob_api.validation import parse_job
from tests.support.manifests import grpo_with

DPO = ("algorithm.name=dpo", "rewards=[]")


@pytest.mark.parametrize(
    ("overrides", "field"),
    [
        (["algorithm.beta=0.04"], "spec.algorithm.klCoefficient"),
        (["beta=0.04"], "spec.algorithm.klCoefficient"),
        ([*DPO, "beta=0.2"], "spec.algorithm.beta"),
        ([*DPO, "algorithm.klCoefficient=0.2"], "spec.algorithm.beta"),
        (["algorithm.epsilon=0.2"], "spec.algorithm.clipLow"),
        (["algorithm.num_generations=4"], "spec.algorithm.samplesPerPrompt"),
        (["sampling.maxCompletionLength=9"], "spec.sampling.maxNewTokens"),
        (["learning_rate=1"], "spec.models.actor.optimizer.learningRate"),
        (["max_new_tokens=9"], "spec.sampling.maxNewTokens"),
        (["models.actor.optimizer.lr=1"], "spec.models.actor.optimizer.learningRate"),
        (["algorithm.name=ppo", "models.critic.lr=1"], "spec.models.critic.optimizer.learningRate"),
        (["per_device_train_batch_size=2"], "spec.batchSize (it counts a step's rows, over all devices)"),
        (["data.max_response_length=9"], "spec.sampling.maxNewTokens"),
        (["algorithm.kl_ctrl.kl_coef=0.1"], "spec.algorithm.klCoefficient"),
        (["actor_rollout_ref.actor.kl_loss_coef=0.1"], "spec.algorithm.klCoefficient"),
        (["trainer.total_epochs=2"], "spec.epochs"),
        (["sampling.max_tokens=100"], "spec.sampling.maxNewTokens"),
        (["max_tokens=100"], "spec.data.maxTokens"),
        (["sampling={n: 4}"], "spec.algorithm.samplesPerPrompt"),
        (["temperature=0.7"], "spec.sampling.temperature"),
        (["algorithm.temperature=0.7"], "spec.sampling.temperature"),
        (["max_seq_length=9"], "spec.data.maxTokens"),
        (["models.actor.lora.r=8"], "spec.models.actor.lora.rank"),
        (["models.actor.optimizer.eps=0.1"], "spec.models.actor.optimizer.epsilon"),
        (["models.actor.optimizer.betas=[0.9, 0.95]"], "spec.models.actor.optimizer.beta1 (and beta2)"),
        (["reward_model.model.path=x"], "spec.rewards (one of type model)"),
    ],
)
def test_our_field_is_named_and_removing_theirs_is_never_advised(overrides, field):
    with pytest.raises(ManifestError) as refusal:
        parse_job(grpo_with(*overrides))
    assert str(refusal.value).endswith(f" {field}.")
    assert "remove" not in str(refusal.value).lower()


def test_every_field_that_is_named_exists():
    from rljob_api.foreign_keys import OUR_FIELDS

    schema = flat_schema(RLJobSpec)
    for path, _ in OUR_FIELDS.values():
        node = schema
        for name in path.split("."):
            assert name in node["properties"], path
            node = node["properties"][name]


@pytest.mark.parametrize("algorithm", ["dpo", "sft"])
def test_no_field_is_advised_that_the_algorithm_refuses(algorithm):
    with pytest.raises(ManifestError, match=f"{algorithm} has no setting like `loss_type`"):
        parse_job(grpo_with(f"algorithm.name={algorithm}", "rewards=[]", "algorithm.loss_type=ipo"))


def test_each_setting_of_a_pasted_section_is_named():
    section = "{rollout: {n: 5, temperature: 0.7}, model: {path: x}, actor: {ppo_epochs: 1}}"
    with pytest.raises(ManifestError) as refusal:
        parse_job(grpo_with(f"actor_rollout_ref={section}"))
    for theirs, ours in {
        "rollout.n": "algorithm.samplesPerPrompt",
        "rollout.temperature": "sampling.temperature",
        "model.path": "models.actor.path",
        "actor.ppo_epochs": "algorithm.updateEpochs",
    }.items():
        assert f"For `actor_rollout_ref.{theirs}`, write spec.{ours}." in str(refusal.value)
