"""The parts of the spec that concern pods, storage and the life cycle."""

from typing import Any

from pydantic import Field

from rljob_api.spec.base import Section
from rljob_api.spec.generation import GeneratorSpec


class TrainerSpec(Section):
    devices_per_pod: int | None = Field(
        None, ge=1, le=1024, description="Devices in each trainer pod. Left out: as many as fit evenly, up to 8."
    )
    template: dict[str, Any] = Field({}, description="A pod template laid over the defaults.")


class GenerationSpec(GeneratorSpec):
    replicas: int | None = Field(None, ge=0, le=4096, description="Generation servers. Overrides the allocation's d.")
    template: dict[str, Any] = Field({}, description="A pod template laid over the defaults.")


class StorageSpec(Section):
    claim_name: str | None = Field(None, description="An existing PersistentVolumeClaim.")
    size: str | None = Field(None, description="The size of the claim that the operator makes.")
    storage_class_name: str | None = Field(None, description="That claim's storage class.")
    access_modes: list[str] | None = Field(None, description="That claim's access modes.")
    uri: str | None = Field(None, description="Object storage, such as s3://bucket/runs.")


class PodSettings(Section):
    """The top-level fields of the spec that say how a job runs, as opposed to what it trains."""

    accelerator: str | None = Field(None, description="The resource name of a device, such as nvidia.com/gpu, or cpu.")
    trainer: TrainerSpec = Field(TrainerSpec(), description="The trainer pods.")
    generation: GenerationSpec = Field(GenerationSpec(), description="What generates, and its pods.")
    storage: StorageSpec = Field(StorageSpec(), description="Where the output folder is.")
    files: list[str] = Field([], max_length=32, description="ConfigMaps laid out in the working directory.")
    env: list[dict[str, Any]] = Field([], max_length=256, description="Environment variables, as on a container.")
    suspend: bool = Field(False, description="Checkpoint and stop all pods until this is false again.")
    backoff_limit: int = Field(3, ge=0, description="How often the trainer is restarted after a failure.")
    stall_seconds: int = Field(1800, ge=1, description="Restart the trainer after this long without progress.")
