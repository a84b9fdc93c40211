"""`spec.models`: where each model comes from and how it is trained."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator
from pydantic.alias_generators import to_camel

from rljob_api.spec.base import FieldError, Section
from rljob_api.spec.endpoint import CONCURRENT_REQUESTS, EndpointSpec

Dtype = Literal["float32", "bfloat16", "float16"]
Backend = Literal["hf", "fsdp", "deepspeed", "megatron", "mock", "mock_train"]


class OptimizerSpec(Section):
    """AdamW and its learning-rate schedule, which advances once a step."""

    learning_rate: float = Field(1e-5, ge=0, description="The peak learning rate.")
    weight_decay: float = Field(0.0, ge=0, description="Decoupled weight decay. Biases and norms get none.")
    beta1: float = Field(0.9, ge=0, lt=1, description="Decay of the gradient's running mean.")
    beta2: float = Field(0.999, ge=0, lt=1, description="Decay of the squared gradient's running mean.")
    epsilon: float = Field(1e-8, gt=0, description="Added to AdamW's denominator.")
    max_grad_norm: float = Field(1.0, ge=0, description="The gradient is scaled down to this norm. 0 turns it off.")
    schedule: Literal["constant", "linear", "cosine"] = Field(
        "constant", description="What the learning rate does after warm-up."
    )
    warmup_ratio: float | None = Field(None, ge=0, le=1, description="The share of all steps spent warming up.")
    warmup_steps: int | None = Field(None, ge=0, description="The number of warm-up steps, in place of warmupRatio.")
    min_learning_rate_ratio: float = Field(
        0.0, ge=0, le=1, description="The share of the peak that a linear or cosine schedule falls to."
    )

    @model_validator(mode="after")
    def _one_warmup(self) -> Self:
        if self.warmup_ratio is not None and self.warmup_steps is not None:
            raise FieldError("warmupSteps", "warmupRatio is set too. Keep one of them.")
        return self


class ModelSource(Section):
    """Where a model's files are."""

    path: str | None = Field(None, min_length=1, max_length=1024, description="A Hugging Face hub name or a folder.")
    revision: str | None = Field(None, max_length=256, description="A hub model's branch, tag or commit.")
    from_job: str | None = Field(
        None, min_length=1, max_length=253, description="Start from the model that this RLJob produces."
    )
    trust_remote_code: bool = Field(False, description="Run the Python code that comes with the model.")

    @property
    def has_source(self) -> bool:
        return self.path is not None or self.from_job is not None

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.path is not None and self.from_job is not None:
            raise FieldError("fromJob", "path is set too. Keep one of them.")
        if self.revision is not None and self.path is None:
            raise FieldError("revision", "it needs a hub name in path.")
        return self


class LoraSpec(Section):
    rank: int = Field(16, ge=1, description="The rank of each adapter.")
    alpha: float = Field(32.0, gt=0, description="Adapters are scaled by alpha / rank.")
    target_modules: list[str] | None = Field(
        None, max_length=64, description="Names of the layers that get adapters. Left out: every linear layer."
    )


class ModelSpec(ModelSource):
    backend: Backend | None = Field(None, description="What trains it. Left out: hf on one device, fsdp on more.")
    backend_options: dict[str, Any] = Field({}, description="Passed to the backend as its own options.")
    dtype: Dtype | None = Field(
        None,
        description="The type it computes in; trained weights stay float32. "
        "Left out: bfloat16 on a GPU, float32 on a CPU.",
    )
    optimizer: OptimizerSpec = Field(OptimizerSpec(), description="AdamW and its schedule.")
    activation_checkpointing: bool = Field(False, description="Recompute each layer's activations to save memory.")
    lora: LoraSpec | None = Field(None, description="Train low-rank adapters in place of all weights.")
    balancing_coefficient: float = Field(
        0.0, ge=0, description="For a mixture of experts: weight of the loss that evens out each sequence's experts."
    )
    freeze_vision: bool = Field(False, description="With images: do not train the vision tower and its projector.")
    random_weights: bool = Field(False, description="Use only the model's config, and start from random weights.")


class TeacherSpec(EndpointSpec, ModelSource):
    """A frozen model on the trainer's devices, or one behind `url`."""

    dtype: Dtype | None = Field(None, description="The type it computes in. Left out: the actor's.")
    timeout_seconds: float = Field(300.0, gt=0, le=86400, description="How long one request to the url may take.")
    concurrency: int = Field(CONCURRENT_REQUESTS, ge=1, le=1024, description="Requests at once, over all ranks.")

    @model_validator(mode="after")
    def _here_or_served(self) -> Self:
        local, given = {*ModelSource.model_fields, "dtype"}, self.model_fields_set
        if self.url is None and not self.has_source:
            raise FieldError("path", "is required. Give a hub name or a folder, or use fromJob or url.")
        for field in sorted(given - local if self.url is None else given & local):
            raise FieldError(to_camel(field), f"is for a teacher {'without' if self.url else 'with'} a url. Remove it.")
        if self.url is not None:
            self.check_api()
        return self


class ModelsSpec(Section):
    actor: ModelSpec = Field(description="The model that is trained or evaluated.")
    reference: ModelSpec | None = Field(
        None, description="The frozen model that KL is measured from. Left out: the actor's starting weights."
    )
    critic: ModelSpec | None = Field(
        None, description="PPO's value model. Left out: the actor's starting weights with a new head."
    )
    teacher: TeacherSpec | None = Field(None, description="What distill learns from. It has the actor's tokenizer.")

    @model_validator(mode="after")
    def _check_roles(self) -> Self:
        if not self.actor.has_source:
            raise FieldError("actor.path", "is required. Give a hub name or a folder, or use fromJob.")
        for field in ("optimizer", "lora", "balancing_coefficient", "freeze_vision"):
            if self.reference and field in self.reference.model_fields_set:
                raise FieldError(f"reference.{to_camel(field)}", "the reference is never trained. Remove it.")
        return self

    def resolved(self, role: Literal["actor", "reference", "critic", "teacher"]) -> ModelSpec:
        """The role's model, with what it leaves out taken from the actor."""
        if role == "teacher":
            given = self.teacher.as_written() if self.teacher and not self.teacher.url else {}
            return ModelSpec.model_validate({"dtype": self.actor.dtype} | given)
        own = getattr(self, role) or ModelSpec()
        inherited = {"dtype"} if role == "reference" else {"dtype", "optimizer", "activation_checkpointing"}
        if not own.has_source:
            inherited |= {*ModelSource.model_fields, "random_weights"}
        return own.model_copy(update={name: getattr(self.actor, name) for name in inherited - own.model_fields_set})
