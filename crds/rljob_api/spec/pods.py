"""The parts of the spec that concern pods, storage and the life cycle."""

import json
import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, GetPydanticSchema, model_validator

from rljob_api.spec.base import FieldError, Section
from rljob_api.spec.generation import GeneratorSpec

MAX_TEMPLATE_BYTES = 64 << 10
WORKER_CONTAINER = "worker"
# Marks the few fields that may be changed after the job is created. The CRD refuses a change to any other.
MUTABLE: dict[str, Any] = {"mutable": True}
_MAX_SECONDS = 1 << 31


def _shaped(pattern: str, what: str, max_length: int) -> Any:
    """A pattern for the API server, and words for the user in its place."""

    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"must be {what}.")
        return text

    limits = Field(max_length=max_length, json_schema_extra={"pattern": f"^({pattern})$"})
    return GetPydanticSchema(lambda _, handler: handler(Annotated[str, limits, AfterValidator(check)]))


ObjectName = Annotated[
    str, _shaped(r"[a-z0-9]([-a-z0-9.]*[a-z0-9])?", "a name of lower-case letters, digits, hyphens and dots", 253)
]
Quantity = Annotated[str, _shaped(r"[0-9]+(\.[0-9]+)?([KMGTP]i|[kMGTP])?", "a size, as in 50Gi", 32)]
Requirement = Annotated[str, _shaped(r"[^-\s][^\r\n]*", "one requirement, as in sympy==1.13.3", 512)]
Accelerator = Annotated[str, _shaped(r"cpu|[a-z0-9.-]+/[\w.-]+", "cpu, or a resource such as nvidia.com/gpu", 253)]
StorageUri = Annotated[
    str, _shaped(r"[a-z][a-z0-9+]*://[^\s?#:]+", "a URI such as s3://bucket/runs, with no credentials in it", 1024)
]


def _check_template(template: dict[str, Any]) -> dict[str, Any]:
    if len(json.dumps(template, default=str)) > MAX_TEMPLATE_BYTES:
        raise ValueError(f"is larger than {MAX_TEMPLATE_BYTES >> 10} KiB. Keep scripts and data in `files`.")
    for key, value in template.items():
        if key not in ("metadata", "spec") or not isinstance(value, dict):
            raise FieldError(key, "a pod template holds only the mappings `metadata` and `spec`. Move it into one.")
    containers = template.get("spec", {}).get("containers") or []
    if not isinstance(containers, list) or not all(isinstance(each, dict) and "name" in each for each in containers):
        raise FieldError("spec.containers", f"must be a list of containers with names. Ours is `{WORKER_CONTAINER}`.")
    for index, container in enumerate(containers):
        if container["name"] != WORKER_CONTAINER and "image" not in container:
            fix = f"Name it `{WORKER_CONTAINER}` to change ours, or give it an image."
            raise FieldError(f"spec.containers[{index}].name", f"it would add a container with no image. {fix}")
    return template


Template = Annotated[dict[str, Any], AfterValidator(_check_template)]
_TEMPLATE = f"A pod template laid over the defaults, with lists merged by name. Our container is `{WORKER_CONTAINER}`."


class TrainerSpec(Section):
    devices_per_pod: int | None = Field(
        None, ge=1, le=1024, description="Devices in each trainer pod. Left out: as many as fit evenly, up to 8."
    )
    profile: ObjectName | None = Field(None, description="A hardware profile, in place of the job's.")
    template: Template = Field({}, description=_TEMPLATE)


class AutoscaleSpec(Section):
    min_replicas: int = Field(1, ge=1, le=4096, description="The fewest generation servers.")
    max_replicas: int = Field(ge=1, le=4096, description="The most generation servers.")

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.max_replicas < self.min_replicas:
            raise FieldError("maxReplicas", f"is less than minReplicas ({self.min_replicas}). Raise it.")
        return self


class GenerationSpec(GeneratorSpec):
    replicas: int | None = Field(
        None,
        ge=0,
        le=4096,
        description="Generation servers. Overrides the allocation's d and autoscale, and is what `kubectl scale` sets.",
        json_schema_extra=MUTABLE,
    )
    autoscale: AutoscaleSpec | None = Field(
        None,
        description="Add and give back servers, starting from the allocation's d, so that a step takes the least "
        "device time.",
        json_schema_extra=MUTABLE,
    )
    profile: ObjectName | None = Field(None, description="A hardware profile, in place of the job's.")
    template: Template = Field({}, description=_TEMPLATE)


class StorageSpec(Section):
    claim_name: ObjectName | None = Field(None, description="An existing PersistentVolumeClaim.")
    size: Quantity | None = Field(
        None, description="The size of a claim that the operator makes. Left out: the chart's."
    )
    storage_class_name: str | None = Field(None, max_length=253, description="That claim's storage class.")
    access_modes: list[Literal["ReadWriteOnce", "ReadWriteMany", "ReadWriteOncePod"]] | None = Field(
        None, min_length=1, max_length=3, description="That claim's access modes. Left out: the chart's."
    )
    uri: StorageUri | None = Field(None, description="Object storage, such as s3://bucket/runs.")

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        given = list(self.as_written())
        for field in ("claimName", "uri"):
            if field in given and len(given) > 1:
                other = next(name for name in given if name != field)
                raise FieldError(other, f"{field} is set too, and then no claim is made. Keep one of them.")
        return self


class SchedulingSpec(Section):
    scheduler: Literal["none", "kueue", "volcano", "scheduler-plugins"] | None = Field(
        None, description="What admits the trainer pods, all together. Left out: the chart's."
    )
    queue: ObjectName | None = Field(None, description="Kueue's LocalQueue, or Volcano's Queue.")
    priority_class_name: ObjectName | None = Field(None, description="The PriorityClass of the job's pods.")


class NameReference(Section):
    name: ObjectName = Field(description="The name of a Secret in the job's namespace.")


class PodSettings(Section):
    """The top-level fields of the spec that say how a job runs, as opposed to what it trains."""

    accelerator: Accelerator | None = Field(
        None,
        description="The resource name of a device, such as nvidia.com/gpu, or cpu. "
        "Left out: the chart's, and under `rljob run` what is there.",
    )
    profile: ObjectName | None = Field(None, description="One of the chart's hardware profiles.")
    trainer: TrainerSpec = Field(TrainerSpec(), description="The trainer pods.")
    generation: GenerationSpec = Field(GenerationSpec(), description="What generates, and its pods.")
    scheduling: SchedulingSpec = Field(SchedulingSpec(), description="The job's queue and priority.")
    storage: StorageSpec = Field(
        StorageSpec(), description="Where the output folder is. Left out: a new claim, which outlives the job."
    )
    files: list[ObjectName] = Field(
        [], max_length=32, description="ConfigMaps laid out in the working directory, as they are at the first start."
    )
    bundle: Annotated[str, _shaped(r"[0-9a-f]{64}", "a SHA-256, as `rljob submit` sets it", 64)] | None = Field(
        None,
        description="Set by `rljob submit`: the SHA-256 of the local folders and models that it carried.",
    )
    packages: list[Requirement] = Field(
        [], max_length=64, description="Python packages that each trainer installs with pip before it starts."
    )
    image: str | None = Field(
        None, min_length=1, max_length=512, description="The worker image. Left out: the chart's."
    )
    image_pull_secrets: list[NameReference] = Field([], max_length=16, description="Secrets for private registries.")
    service_account_name: ObjectName | None = Field(
        None, description="The pods' service account, for a cloud identity. They get no Kubernetes token."
    )
    env: list[dict[str, Any]] = Field([], max_length=256, description="Environment variables, as on a container.")
    env_from: list[dict[str, Any]] = Field(
        [], max_length=32, description="Secrets and ConfigMaps to take variables from, as on a container."
    )
    suspend: bool = Field(
        False, description="Checkpoint and stop all pods until this is false again.", json_schema_extra=MUTABLE
    )
    backoff_limit: int = Field(
        3,
        ge=0,
        description="How often the trainer is restarted after a failure. Preemptions do not count.",
        json_schema_extra=MUTABLE,
    )
    forgive_failures_after_checkpoint: bool = Field(
        False,
        description="A new checkpoint sets the count of failures back to 0, so that backoffLimit ends only a job "
        "that gets nowhere.",
        json_schema_extra=MUTABLE,
    )
    active_deadline_seconds: int | None = Field(
        None,
        ge=1,
        le=_MAX_SECONDS,
        description="Fail the job this long after it started or was last resumed.",
        json_schema_extra=MUTABLE,
    )
    ttl_seconds_after_finished: int | None = Field(
        None,
        ge=0,
        le=_MAX_SECONDS,
        description="Delete the job, but not its storage, this long after it has finished.",
        json_schema_extra=MUTABLE,
    )
    startup_deadline_seconds: int = Field(
        3600,
        ge=1,
        le=_MAX_SECONDS,
        description="An attempt fails if its pods are not all up this long after the first of them got a node.",
        json_schema_extra=MUTABLE,
    )
    unresponsive_seconds: int = Field(
        120,
        ge=1,
        le=_MAX_SECONDS,
        description="A worker has failed when it has not answered for this long.",
        json_schema_extra=MUTABLE,
    )
    stall_seconds: int = Field(1800, ge=1, description="Restart the trainer after this long without progress.")

    @model_validator(mode="after")
    def _check_environment(self) -> Self:
        for index, variable in enumerate(self.env):
            if not isinstance(variable.get("name"), str) or set(variable) - {"name", "value", "valueFrom"}:
                raise FieldError(f"env[{index}]", "must have a name, and a value or valueFrom, as on a container.")
            if not isinstance(variable.get("value") or "", str) or variable.get("value") == 0:
                raise FieldError(f"env[{index}].value", "must be text. Put it in quotes.")
        for index, source in enumerate(self.env_from):
            references = [value for key, value in source.items() if key != "prefix"]
            named = len(references) == 1 and isinstance(references[0], dict) and "name" in references[0]
            if not named or not {"secretRef", "configMapRef"} & set(source):
                raise FieldError(
                    f"envFrom[{index}]", "must be `secretRef: {name: ...}` or `configMapRef: {name: ...}`."
                )
        return self
