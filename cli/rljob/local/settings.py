"""A run's settings as its output folder keeps them, and which of them a later run has changed."""

import hashlib
import json
from collections.abc import Iterator
from typing import Any

from rljob.local.surroundings import laid_out_files
from rljob_api.errors import UserError
from rljob_api.manifest import Manifest
from rljob_api.spec import RLJob
from rljob_api.spec.models import ModelSpec
from rljob_api.spec.pods import PodSettings
from rljob_api.steering import Values, is_steerable
from rljob_worker.output.inputs import differing
from rljob_worker.output.store import Store

SETTINGS = "run-settings.json"
FILE_PREFIX = "spec.files: "

# These say how a job runs and not what it learns, so a stopped job may go on with other values.
_FREE_TO_CHANGE = {"checkpoint", "logging", "export", "maxTokensPerMicroBatch", "activationCheckpointing"}


def read_settings(store: Store, name: str, job: RLJob) -> dict[str, Any]:
    """What release 0.1.0 did not keep is taken to be as in `job`."""
    try:
        return _given_defaults(job) | dict(json.loads(store.read(SETTINGS) or b""))
    except (ValueError, TypeError):
        raise UserError(
            f"{store.location} is the output of {name}, which `rljob run` did not start. Choose another --output, "
            "and set spec.resumeFrom to go on from its checkpoint.",
            "OutputInUse",
        ) from None


def settings_of(manifest: Manifest, job: RLJob) -> dict[str, Any]:
    """By field. Those that concern only pods are left out, and with them any secrets in `env`."""
    ignored = set(PodSettings.model_fields) - {"generation", "packages"}
    spec = job.spec.model_dump(mode="json", exclude_defaults=True, exclude=ignored)
    for field in ("replicas", "autoscale", "template", "profile"):
        spec.get("generation", {}).pop(field, None)
    files = {FILE_PREFIX + name: _digest(content) for name, content in laid_out_files(manifest, job).items()}
    return {"metadata.name": job.name, **dict(_leaves("spec", spec)), **_given_defaults(job), **files}


def _given_defaults(job: RLJob) -> dict[str, Any]:
    """Where writing a default out, as in `lora: {}`, makes another job than leaving it out."""
    models = job.spec.models
    critic = models.critic or ModelSpec()
    return {
        "spec.models.actor.lora": models.actor.lora is not None,
        "spec.models.critic.lora": critic.lora is not None,
        "spec.models.critic.optimizer": "optimizer" in critic.model_fields_set,
        "spec.algorithm.samplesPerPrompt in evaluation": job.spec.algorithm.evaluation_samples,
    }


def _leaves(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(f"{path}.{key}", item)
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _leaves(f"{path}[{index}]", item)
    else:
        may_be_secret = isinstance(value, str) and ("://" in value or ".args" in path or ".headers" in path)
        yield path, _digest(value.encode()) if may_be_secret else value


def _digest(content: bytes) -> dict[str, str]:
    return {"sha256": hashlib.sha256(content).hexdigest()}


def changed_settings(old: dict[str, Any], new: dict[str, Any], finished: bool) -> list[str]:
    fields = [field for field in differing(old, new) if not _is_code(field)]
    return [field for field in fields if finished or not _FREE_TO_CHANGE & set(field.split("."))]


def steered_among(settings: dict[str, Any]) -> Values:
    return {field: value for field, value in settings.items() if is_steerable(field)}


def changed_code(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """Code in a ConfigMap may be mended, like that in any other file."""
    return [field.removeprefix(FILE_PREFIX) for field in differing(old, new) if _is_code(field)]


def _is_code(field: str) -> bool:
    return field.startswith(FILE_PREFIX) and field.endswith(".py")
