"""The operator's settings, which the chart writes from its values."""

from pathlib import Path
from typing import Any, Literal

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic.alias_generators import to_camel

from rljob_api.errors import UserError

Scheduler = Literal["none", "kueue", "volcano", "scheduler-plugins"]


class _Part(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, extra="forbid", frozen=True, coerce_numbers_to_str=True)


class Resources(_Part):
    requests: dict[str, str] = {}
    limits: dict[str, str] = {}


class Profile(_Part):
    """A kind of hardware, and what a pod needs to run on it."""

    accelerator: str | None = None
    node_selector: dict[str, str] = {}
    tolerations: list[dict[str, Any]] = []
    resources_per_device: Resources = Resources()
    resources_per_pod: Resources = Resources()
    topology_keys: list[str] | None = None
    capabilities: list[str] = []
    env: list[dict[str, Any]] = []
    template: dict[str, Any] = {}


class ModelCache(_Part):
    claim_name: str = ""
    read_only: bool = False


class Storage(_Part):
    size: str = "50Gi"
    storage_class_name: str = ""
    access_modes: list[str] = ["ReadWriteOnce"]


class WorkerDefaults(Profile):
    """The profile that lies under every other."""

    images: dict[Literal["hf", "vllm", "sglang"], str]
    image_pull_policy: str = "IfNotPresent"
    image_pull_secrets: list[dict[str, str]] = []
    pod_security_context: dict[str, Any] = {}
    grace_seconds: int = 120
    derive_resources: bool = False
    model_cache: ModelCache = ModelCache()
    storage: Storage = Storage()


class Scheduling(_Part):
    enabled: list[Scheduler] = []
    default: Scheduler = "none"
    queue: str = ""
    scheduler_names: dict[Scheduler, str] = {}


class NetworkPolicy(_Part):
    enabled: bool = True
    readers: list[dict[str, Any]] = []  # peers that may reach a worker's HTTP port: the operator and the scraper


class Config(_Part):
    name: str  # of the operator's Lease and of the Secret with its key
    namespace: str  # where those are
    namespaces: list[str] = []  # where jobs are; none means everywhere
    port: int = 8080
    log_format: Literal["text", "json"] = "text"
    lease_seconds: int = 15
    retry_seconds: float = 5
    audit_seconds: float = 60
    worker: WorkerDefaults
    profiles: dict[str, Profile] = {}
    scheduling: Scheduling = Scheduling()
    network_policy: NetworkPolicy = NetworkPolicy()


def load_config(path: Path) -> Config:
    try:
        return Config.model_validate(yaml.safe_load(path.read_text(encoding="utf-8")))
    except (OSError, yaml.YAMLError, ValidationError) as error:
        raise UserError(f"{path} is not the configuration that the chart writes: {error}") from None
