"""What the search chose, as the status keeps it and as workers are told it."""

from typing import TYPE_CHECKING

from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

if TYPE_CHECKING:  # the status and the protocol are read without the spec's models
    from rljob_api.spec import RLJobSpec


class Choice(BaseModel):
    model_config = ConfigDict(
        alias_generator=to_camel, validate_by_name=True, serialize_by_alias=True, frozen=True, defer_build=True
    )

    allocation: str = Field(description="What stands in for `auto`.")
    activation_checkpointing: bool = Field(description="Whether layers' activations are computed again.")
    max_tokens_per_micro_batch: int = Field(description="Tokens in one forward pass.")
    step_seconds: float = Field(0.0, description="The estimated time of a step.")
    hardware: str = Field("", description="The devices that it was chosen for.")

    def __str__(self) -> str:
        checkpointing = "activation checkpointing and " if self.activation_checkpointing else ""
        return f"{self.allocation}, with {checkpointing}micro-batches of {self.max_tokens_per_micro_batch} tokens"


def with_choice(spec: "RLJobSpec", choice: Choice | None) -> "RLJobSpec":
    """The spec as if the choice were written in it. What the user did write stays."""
    if choice is None:
        return spec
    actor = spec.models.actor
    if "activation_checkpointing" not in actor.model_fields_set:
        actor = actor.model_copy(update={"activation_checkpointing": choice.activation_checkpointing})
    chosen = {
        "allocation": choice.allocation,
        "devices": None,
        "max_tokens_per_micro_batch": spec.max_tokens_per_micro_batch or choice.max_tokens_per_micro_batch,
        "models": spec.models.model_copy(update={"actor": actor}),
    }
    return spec.model_copy(update=chosen)
