"""What it takes beside trained weights to make a model of them. Every checkpoint holds it. No torch here."""

import re
from typing import Any

from rljob_api.protocol import Message
from rljob_api.spec import RLJobSpec
from rljob_api.spec.pods import PodSettings
from rljob_worker.runtime.logs import Redactor

_HIDDEN = "..."


class Origin(Message):
    job_name: str
    spec: dict[str, Any]  # as `public_spec` gives it
    base: str  # the model that the job began with: a hub name, an absolute path or a URI
    revision: str | None = None  # its commit, if it is on the hub
    chat_template: Any = None
    row_format: Any = None
    end_tokens: list[int]
    sees_images: bool = False


def public_spec(spec: RLJobSpec) -> dict[str, Any]:
    """What says how the model was trained, without anything that may be a secret."""
    private = {*PodSettings.model_fields, "logging"}
    written = spec.model_dump(mode="json", exclude_unset=True, exclude_none=True, exclude=private)
    return dict(_without_secrets(written, Redactor(spec), hides_text=False))


def _without_secrets(value: Any, redact: Redactor, hides_text: bool) -> Any:
    if isinstance(value, dict):
        free_form = ("args", "headers")
        return {key: _without_secrets(item, redact, hides_text or key in free_form) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_secrets(item, redact, hides_text) for item in value]
    if isinstance(value, str):
        return _HIDDEN if hides_text else _redacted(value, redact) if "://" in value else value
    return value


def _redacted(text: str, redact: Redactor) -> str:
    """A URL stays one, even if a secret variable holds all of it. `rljob export` has to read the spec again."""
    scheme, hidden = re.match(r"\w+://", text), redact(text)
    return f"{scheme[0]}{_HIDDEN}" if scheme and not hidden.startswith(scheme[0]) else hidden
