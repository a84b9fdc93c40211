"""The whole manifest, and the rules that span its sections."""

from typing import Any, Literal, Self

from pydantic import ConfigDict, Field, model_validator
from pydantic.alias_generators import to_camel

from rljob_api.allocation import AUTO, MAX_ALLOCATION_LENGTH, MAX_DEVICES
from rljob_api.errors import suggest
from rljob_api.spec.agent import AGENT_REWARD, AgentSpec
from rljob_api.spec.algorithm import GROUP_SETTINGS, AlgorithmSpec
from rljob_api.spec.base import FieldError, Section
from rljob_api.spec.checkpoint import CheckpointSpec, ResumeFrom
from rljob_api.spec.data import DataSpec
from rljob_api.spec.export import ExportSpec
from rljob_api.spec.models import ModelsSpec
from rljob_api.spec.monitoring import EvaluationSpec, HooksSpec, LoggingSpec, ReplaySpec
from rljob_api.spec.pods import PodSettings
from rljob_api.spec.rewards import RewardSpec
from rljob_api.spec.sampling import SamplingSpec

GROUP = "rljob.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
KIND = "RLJob"
PLURAL = "rljobs"

# The name starts the names of Services and pod host names, which are DNS labels of at most 63 characters.
MAX_NAME_LENGTH = 40
NAME_PATTERN = r"^[a-z]([-a-z0-9]*[a-z0-9])?$"
_OTHER_METADATA = {
    *("uid", "resourceVersion", "generation", "selfLink", "ownerReferences", "finalizers", "managedFields"),
    *("creationTimestamp", "deletionTimestamp", "deletionGracePeriodSeconds"),
}


class RLJobSpec(PodSettings):
    algorithm: AlgorithmSpec = Field(description="The algorithm and its settings.")
    allocation: str = Field(
        "d1m1p1",
        max_length=MAX_ALLOCATION_LENGTH,
        description="How many devices the job takes and how models are spread over them, such as vllm.d4m1p1+d2m2p1. "
        "With auto, the quickest one of `devices` that fits is chosen at the first start.",
    )
    devices: int | None = Field(
        None,
        ge=1,
        le=MAX_DEVICES,
        description="With allocation: auto, the devices for training and generation together.",
    )
    models: ModelsSpec = Field(description="The actor, and the other models that the algorithm needs.")
    rewards: list[RewardSpec] = Field([], max_length=32, description="Their weighted sum is a completion's reward.")
    agent: AgentSpec | None = Field(None, description="Episodes of many turns, with tools, environments or a program.")
    data: DataSpec = Field(description="The rows to train and evaluate on.")
    sampling: SamplingSpec = Field(SamplingSpec(), description="How completions are drawn.")
    steps: int | None = Field(None, ge=1, description="How many steps to train, in place of epochs.")
    epochs: int | None = Field(None, ge=1, description="Passes over the data. With neither this nor steps: 1.")
    batch_size: int = Field(8, ge=1, le=1 << 20, description="Data rows in each step, over all devices.")
    max_tokens_per_micro_batch: int | None = Field(
        None,
        ge=1,
        description="Tokens in one forward pass: it sets memory use and never the result. A longer sequence runs "
        "alone. Left out: 768 on a CPU, or 2048 with experts; on a GPU, the most up to 16384 that fit.",
    )
    seed: int = Field(0, ge=0, lt=1 << 53, description="Decides the data order, the samples and any new weights.")
    checkpoint: CheckpointSpec = Field(CheckpointSpec(), description="When checkpoints are taken and how many stay.")
    resume_from: ResumeFrom | None = Field(
        None, description="Go on from another job's checkpoint. An eval job evaluates it."
    )
    export: ExportSpec = Field(ExportSpec(), description="The form of the trained model, and where else it goes.")
    evaluation: EvaluationSpec = Field(EvaluationSpec(), description="How data.eval is evaluated.")
    replay: ReplaySpec | None = Field(None, description="Train on earlier steps' rollouts too.")
    hooks: HooksSpec = Field(HooksSpec(), description="Your functions, called around each step.")
    logging: LoggingSpec = Field(LoggingSpec(), description="What is recorded beside metrics.jsonl.")
    rehearsal: bool = Field(
        False, description="Run a few steps of the whole job on tiny random models, to find mistakes in seconds."
    )

    @property
    def summed_rewards(self) -> list[RewardSpec]:
        """With the one that an environment or a program gives."""
        own = RewardSpec.model_construct(type="python", name=AGENT_REWARD)
        return [own, *self.rewards] if self.agent and self.agent.gives_rewards else self.rewards

    @model_validator(mode="after")
    def _check_automatic_allocation(self) -> Self:
        if self.allocation != AUTO:
            if self.devices:
                problem = (
                    f"only allocation: auto takes it, and this is `{self.allocation:.40}`. Remove it, or write auto."
                )
                raise FieldError("devices", problem)
            return self
        if not self.devices:
            raise FieldError("devices", "allocation: auto needs it. Say how many devices the job may take.")
        if (self.generation.profile or self.profile) != (self.trainer.profile or self.profile):
            raise FieldError("allocation", "auto takes all devices to be alike. Use one profile, or write a layout.")
        return self

    @model_validator(mode="after")
    def _check_the_agents_data(self) -> Self:
        if self.agent and not self.data.apply_chat_template:
            raise FieldError("data.applyChatTemplate", "an agent's turns need the chat template. Remove it.")
        if self.agent and self.data.overlong == "truncate":
            raise FieldError("data.overlong", "an agent's prompt cannot be cut. Use drop or fail.")
        return self

    @model_validator(mode="after")
    def _check_length_and_data(self) -> Self:
        if self.steps is not None and self.epochs is not None:
            raise FieldError("epochs", "steps is set too. Keep one of them.")
        if not self.data.train and (self.algorithm.trains or not self.data.eval):
            raise FieldError("data.train", "is required. Name at least one source, such as [{path: train.jsonl}].")
        return self

    @model_validator(mode="after")
    def _check_what_the_algorithm_uses(self) -> Self:
        algorithm, calls = self.algorithm, self.algorithm.model_calls
        if algorithm.generates and not self.summed_rewards and "teacher_inf" not in calls:
            raise FieldError("rewards", f"{algorithm.name} needs at least one, such as [{{type: math}}].")
        for field in ("rewards", "sampling", "replay", "agent"):
            if not algorithm.generates and field in self.model_fields_set and getattr(self, field):
                raise FieldError(field, f"{algorithm.name} samples no completions. Remove it.")
        if algorithm.generates and algorithm.trains and self.sampling.temperature == 0:
            raise FieldError("sampling.temperature", "at 0 all samples are equal and nothing is learned. Raise it.")
        if self.models.reference and "ref_inf" not in calls:
            raise FieldError("models.reference", "nothing uses it. Remove it, or set algorithm.klCoefficient.")
        if self.models.critic and not {"critic_inf", "critic_train"} & set(calls):
            raise FieldError("models.critic", f"{algorithm.name} has no critic. Remove it.")
        return self

    @model_validator(mode="after")
    def _check_the_teacher(self) -> Self:
        algorithm, teacher, temperature = self.algorithm, self.models.teacher, self.sampling.temperature
        if bool(teacher) != ("teacher_inf" in algorithm.model_calls):
            missing = f"{algorithm.name} needs one, such as {{path: some/larger}}."
            raise FieldError("models.teacher", f"{algorithm.name} has none. Remove it." if teacher else missing)
        if teacher and teacher.url and temperature != 1:
            raise FieldError("sampling.temperature", "a teacher's url gives probabilities at 1 only. Remove it.")
        if teacher and not self.summed_rewards:
            for field in sorted(algorithm.model_fields_set & GROUP_SETTINGS):
                raise FieldError(f"algorithm.{to_camel(field)}", "the job has no rewards. Remove it, or add some.")
            if self.evaluation.temperature not in (None, temperature):
                raise FieldError("evaluation.temperature", "the KL is measured at sampling.temperature. Remove it.")
        return self

    @model_validator(mode="after")
    def _check_the_mixture(self) -> Self:
        algorithm, keys = self.algorithm, [reward.key for reward in self.rewards]
        if self.data.retire_solved and not (algorithm.trains and self.summed_rewards):
            raise FieldError("data.retireSolved", "it is for a job that trains on rewards. Remove it.")
        if not algorithm.trains and any(source.weight for source in self.data.train):
            raise FieldError("data.train[0].weight", f"{algorithm.name} takes every row once. Remove it.")
        used: set[str] = set()
        for role in ("train", "eval"):
            for index, source in enumerate(getattr(self.data, role)):
                used.update(source.rewards or keys)
                for name in (name for name in source.rewards or () if name not in keys):
                    fix = suggest(name, keys) if keys else "Remove it."
                    raise FieldError(f"data.{role}[{index}].rewards", f"there is no reward named `{name}`. {fix}")
        for index, reward in enumerate(self.rewards):
            if reward.key not in used:
                raise FieldError(f"rewards[{index}]", f"no source lists `{reward.key}`. Add it to one, or remove it.")
            samples = algorithm.samples_per_prompt if algorithm.trains else self.evaluation.samples_per_prompt
            if reward.mode == "rank" and (samples or algorithm.evaluation_samples) == 1:
                raise FieldError(f"rewards[{index}].mode", "one completion cannot be ranked. Raise samplesPerPrompt.")
        return self

    @model_validator(mode="after")
    def _check_what_goes_on_around_the_loop(self) -> Self:
        name, evaluation = self.algorithm.name, self.evaluation.as_written()
        for field in ("hooks", "replay"):
            if not self.algorithm.trains and self.as_written().get(field):
                raise FieldError(field, f"{name} has no training steps. Remove it.")
        for field in evaluation:
            if self.algorithm.trains and not self.data.eval:
                raise FieldError(f"evaluation.{field}", "there is nothing to evaluate. Add a source to data.eval.")
            if field != "everySteps" and not self.algorithm.generates:
                raise FieldError(f"evaluation.{field}", f"{name} is evaluated by its loss, without samples. Remove it.")
        return self

    @model_validator(mode="after")
    def _check_the_result(self) -> Self:
        actor = self.models.actor
        for field, given in (("export", self.export.as_written()), ("checkpoint.keepBest", self.checkpoint.keep_best)):
            if given and not self.algorithm.trains:
                raise FieldError(field, f"{self.algorithm.name} trains no model. Remove it.")
        if self.checkpoint.keep_best and not self.evaluation.every_steps:
            raise FieldError("checkpoint.keepBest", "it needs evaluations. Set data.eval and evaluation.everySteps.")
        if not self.export.merge_lora and (not actor.lora or actor.random_weights):
            problem = "no file holds its random base" if actor.lora else "models.actor has no lora"
            raise FieldError("export.mergeLora", f"adapters cannot be written alone, since {problem}. Remove it.")
        return self

    @model_validator(mode="after")
    def _check_reward_names(self) -> Self:
        keys = [reward.key for reward in self.summed_rewards]
        for index, key in enumerate(reward.key for reward in self.rewards):
            if key in keys[: len(keys) - len(self.rewards) + index]:
                raise FieldError(f"rewards[{index}].name", f"two rewards would be logged as `{key}`. Name them apart.")
        if (named := self.evaluation.pass_reward) is not None and named not in keys:
            raise FieldError("evaluation.passReward", f"there is no reward named `{named}`. {suggest(named, keys)}")
        return self


class Metadata(Section):
    """What we read of Kubernetes' object metadata. Its other fields are kept as they are."""

    model_config = ConfigDict(extra="allow")

    name: str | None = Field(None, pattern=NAME_PATTERN, max_length=MAX_NAME_LENGTH)
    generate_name: str | None = Field(None, pattern=r"^[a-z][-a-z0-9]*$")
    namespace: str | None = None
    labels: dict[str, str] = Field({})
    annotations: dict[str, str] = Field({})

    @model_validator(mode="after")
    def _check_fields(self) -> Self:
        for field in sorted(set(self.model_extra or ()) - _OTHER_METADATA):
            raise FieldError(field, f"unknown field. {suggest(field, map(to_camel, Metadata.model_fields))}")
        if not self.name and not self.generate_name:
            raise FieldError("name", "is required. Give the job a name such as my-job.")
        return self


class RLJob(Section):
    api_version: Literal["rljob.dev/v1alpha1"] = "rljob.dev/v1alpha1"
    kind: Literal["RLJob"] = "RLJob"
    metadata: Metadata
    spec: RLJobSpec
    status: dict[str, Any] | None = None

    @property
    def name(self) -> str:
        """The job's name, or the stem of the name that the API server will generate."""
        return self.metadata.name or (self.metadata.generate_name or "").rstrip("-")

    def as_written(self) -> dict[str, Any]:
        return {"apiVersion": API_VERSION, "kind": KIND, **super().as_written()}
