"""A job's `status`: all that the life cycle remembers, and all that users are told."""

import math
from datetime import UTC, datetime
from enum import StrEnum
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer, WithJsonSchema
from pydantic.alias_generators import to_camel

from rljob_api.auto.choice import Choice


def parse_time(text: str) -> int:
    return int(datetime.fromisoformat(text).timestamp())


def format_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


# Whole Unix seconds in Python, RFC 3339 in JSON.
Time = Annotated[
    int,
    BeforeValidator(lambda value: parse_time(value) if isinstance(value, str) else math.floor(value)),
    PlainSerializer(format_time, when_used="json"),
    WithJsonSchema({"type": "string", "format": "date-time"}),
]


class Phase(StrEnum):
    PENDING = "Pending"
    STARTING = "Starting"
    RUNNING = "Running"
    RESTARTING = "Restarting"
    SUSPENDED = "Suspended"
    SUCCEEDED = "Succeeded"
    FAILED = "Failed"


class _Part(BaseModel):
    """Unknown fields are dropped, so that a client reads the status that a newer operator wrote."""

    model_config = ConfigDict(
        alias_generator=to_camel, validate_by_name=True, serialize_by_alias=True, defer_build=True
    )

    def as_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_none=True)


class Condition(_Part):
    type: str = Field(description="Complete, Failed, Suspended, Reconciling, Stalled, ServersReady or EditRefused.")
    status: Literal["True", "False"] = Field(description="Whether it holds.")
    reason: str = Field(description="Why, as one CamelCase word.")
    message: str = Field("", description="Why, as a sentence.")
    last_transition_time: Time = Field(description="When it last turned true or false.")
    observed_generation: int | None = Field(None, description="The generation of the spec that it describes.")


class Progress(_Part):
    step: int = Field(0, description="The last finished step. A restart sets it back to the checkpoint's.")
    total_steps: int | None = Field(None, description="How many steps the job takes, once training has begun.")
    metrics: dict[str, float] = Field({}, description="The last step's metrics.")
    activity: str = Field("", description="What the trainer is doing.")
    checkpoint_step: int | None = Field(None, description="The step of the newest whole checkpoint.")


class Failure(_Part):
    reason: str = Field(description="The cause, as one CamelCase word.")
    message: str = Field(description="The cause, in the worker's own words.")
    time: Time = Field(description="When it was noticed.")
    step: int = Field(description="The job's step at that time.")
    attempt: int = Field(description="The attempt that it ended.")
    checkpoint_step: int | None = Field(None, description="The trainer's furthest checkpoint up to that time.")
    node: str | None = Field(None, description="Where the worker ran that failed first.")


class AvoidedNode(_Part):
    name: str = Field(description="The node's name.")
    why: str = Field(description="What happened there.")
    barred: bool = Field(False, description="No pod goes there. Otherwise one does only if no other node has room.")


class Needs(_Part):
    memory: int | None = Field(None, ge=0, le=1 << 50, description="Bytes of the node's memory, for one pod.")
    disk: int | None = Field(None, ge=0, le=1 << 50, description="Bytes of its disk.")

    def covers(self, other: "Needs") -> bool:
        """What is left out here is somebody else's to decide."""
        pairs = (self.memory, other.memory), (self.disk, other.disk)
        return all(own is None or own >= (wanted or 0) for own, wanted in pairs)


class ServerSlot(_Part):
    """The place of one generation server, which a new one takes when the last has gone."""

    attempt: int = Field(0, description="Grows each time that the server is replaced.")
    failures: int = Field(0, description="How often it has failed since the job last finished a step.")
    retry_time: Time | None = Field(None, description="When its replacement may start.")
    last_failure: Failure | None = Field(None, description="Why it last failed.")


class Growth(_Part):
    servers: int = Field(description="The servers in service before it.")
    token_seconds: float = Field(description="A token's time with those.")
    longest_tokens: float = Field(description="How long the samples were that the trainer waited for.")


class AutoscaleStatus(_Part):
    replicas: int = Field(description="The generation servers that the job should have.")
    reason: str = Field("", description="The last decision, as one CamelCase word.")
    message: str = Field("", description="The last decision, and why it was made.")
    previous_replicas: int | None = Field(None, description="The number before, if a measurement changed it.")
    last_scale_time: Time | None = Field(None, description="When the number last changed.")
    starting: bool = Field(True, description="Servers that were asked for have yet to come into service.")
    startup_seconds: int = Field(0, description="How long the last new servers took from a node to service.")
    fastest_token_seconds: float | None = Field(None, description="The least time for a token that any call has taken.")
    growth: Growth | None = Field(None, description="The last growth, until it has proved to be of use.")
    grow_again_step: int = Field(0, description="After a growth that was of no use, the next waits for this step.")

    def news_since(self, old: "AutoscaleStatus | None") -> tuple[str, str] | None:
        """The reason and message of a decision that has been made since, for an event."""
        decided = self.reason and (old is None or (old.reason, old.message) != (self.reason, self.message))
        return (self.reason, self.message) if decided else None


class Pinned(_Part):
    """What is fixed at the first start, so that a restart trains the same thing."""

    trainer_image: str = Field(description="The trainer's image, by digest once a pod has run it.")
    generation_image: str | None = Field(None, description="The generation servers' image, likewise.")
    scheduler: str = Field("none", description="What admits the pods.")
    job_outputs: dict[str, str] = Field({}, description="The output folder of each job that fromJob names.")
    files: list[str] = Field([], description="The SHA-256 of each of `files`, to make a deleted copy again.")
    key_id: str | None = Field(None, description="Which of the operator's keys the job's tokens are derived from.")


class PinnedChoice(Choice):
    first_attempt: int = Field(0, description="The first attempt that runs with it. Those before only chose it.")


class Edit(_Part):
    step: int = Field(description="The first step with the new value.")
    field: str = Field(description="The setting, such as spec.steps.")
    was: int | float | None = Field(None, description="Its value before. Left out: it had none.")
    now: int | float | None = Field(None, description="Its value from that step on. Left out: it has none.")

    def __str__(self) -> str:
        was, now = ("unset" if value is None else value for value in (self.was, self.now))
        return f"{self.field.removeprefix('spec.')}: {was} to {now}"


class Steering(_Part):
    generation: int = Field(1, description="The generation of the spec that brought these values.")
    values: dict[str, int | float] = Field({}, description="By field, those that are not the default.")


class JobStatus(_Part):
    phase: Phase = Field(Phase.PENDING, description="Where the job is in its life.")
    reason: str = Field("", description="Why it is in this phase, as one CamelCase word.")
    message: str = Field("", description="Why it is in this phase, as a sentence.")
    observed_generation: int | None = Field(None, description="The generation of the spec that this describes.")
    conditions: list[Condition] = Field([], description="The same facts, by Kubernetes' conventions.")
    progress: Progress = Field(default_factory=Progress, description="How far training has come.")
    warnings: list[str] = Field([], description="What the plan and the trainer warn of.")
    output_uri: str | None = Field(None, description="The output folder: pvc://CLAIM/PATH, or an object storage URI.")
    start_time: Time | None = Field(None, description="When the job was first seen, or last resumed.")
    completion_time: Time | None = Field(None, description="When it succeeded or failed.")
    attempt: int = Field(0, description="The number of the trainer's current or next start.")
    attempt_start_time: Time | None = Field(None, description="When that start was made. Unset between attempts.")
    retry_time: Time | None = Field(None, description="When the next attempt may start.")
    restarts: int = Field(0, description="How often the trainer was restarted, after failures and preemptions.")
    failures: int = Field(0, description="The trainer's failures that count against backoffLimit.")
    last_failure: Failure | None = Field(None, description="The trainer's last failure. Its pods are kept.")
    replicas: int = Field(0, description="Generation servers that exist or are being made.")
    ready_replicas: int = Field(0, description="Generation servers that answer.")
    selector: str | None = Field(None, description="Selects the generation pods, for a HorizontalPodAutoscaler.")
    servers: list[ServerSlot] = Field([], description="The restarts of each generation server.")
    autoscale: AutoscaleStatus | None = Field(None, description="What generation.autoscale has decided and learnt.")
    choice: PinnedChoice | None = Field(None, description="What `allocation: auto` chose at the first start.")
    micro_batch_tokens: int | None = Field(None, description="A micro-batch's size since a restart for lack of memory.")
    needs: dict[str, Needs] = Field({}, description="What each role's pods request, if the models are large.")
    avoided_nodes: list[AvoidedNode] = Field([], description="Nodes that failed or were slow. Suspending clears it.")
    network: str | None = Field(None, description="What joins the trainer's ranks, and how fast it was at their start.")
    pinned: Pinned | None = Field(None, description="What was fixed at the first start.")
    steering: Steering | None = Field(None, description="The changeable training settings, as last accepted.")
    edits: list[Edit] = Field([], description="The last changes of those settings that the trainer has made.")

    @property
    def finished(self) -> bool:
        return self.phase in (Phase.SUCCEEDED, Phase.FAILED)

    def clone(self) -> "JobStatus":
        """A deep copy, in a fraction of copy.deepcopy's time."""
        return JobStatus.model_validate(self.model_dump())

    def condition(self, kind: str) -> Condition | None:
        return next((condition for condition in self.conditions if condition.type == kind), None)
