"""`spec.rewards`: what scores a completion."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator
from pydantic.alias_generators import to_camel

from rljob_api.spec.base import FieldError, ImportPath
from rljob_api.spec.data import METRIC_NAME_PATTERN
from rljob_api.spec.endpoint import EndpointSpec
from rljob_api.spec.models import Dtype, ModelSource
from rljob_api.spec.sandbox import SandboxLimits

_RULES = {"timeout_seconds", "concurrency", "error_score", "max_failed_groups"}
# A field that a type would ignore is refused.
FIELDS: dict[str, set[str]] = {
    "math": _RULES,
    "code": _RULES | {*SandboxLimits.model_fields},
    "python": _RULES | {"function", "signature", "args"},
    "http": _RULES | {"url", "token_env", "retries"},
    "judge": _RULES | {*EndpointSpec.model_fields, "rubric", "mode", "explain", "args"},
    "model": {*ModelSource.model_fields, "label", "dtype"},
}


class RewardSpec(EndpointSpec, SandboxLimits, ModelSource):
    type: Literal["math", "code", "python", "model", "http", "judge"] = Field(description="The kind of reward.")
    name: str | None = Field(
        None,
        max_length=63,
        pattern=METRIC_NAME_PATTERN,
        description="Its name in metrics. Left out: the function's name, or the type.",
    )
    weight: float = Field(1.0, description="Its weight in the sum. At 0 it is only logged.")

    timeout_seconds: float | None = Field(
        None,
        gt=0,
        le=86400,
        description="How long one call, or one run of code, may take. "
        "Left out: 10 for math and code, 60 for the others.",
    )
    concurrency: int | None = Field(
        None,
        ge=1,
        le=1024,
        description="Calls at once. Left out: a process for each core up to 4, or 32 for a url or an async function.",
    )
    error_score: float = Field(0.0, description="What it adds, before the weight, for a completion that it failed on.")
    max_failed_groups: int = Field(
        8,
        ge=0,
        description="The job stops when it fails on all completions of this many prompts in a row. "
        "0 stops at the first error.",
    )

    function: ImportPath | None = Field(None, description="python: the function, as `module:attribute`.")
    signature: Literal["trl", "verl"] | None = Field(
        None, description="python: how the function is called. Left out: told from its parameters."
    )
    args: dict[str, Any] = Field({}, description="python: further keyword arguments. judge: fields of the request.")

    rubric: str | None = Field(None, max_length=65536, description="judge: what makes a completion good.")
    mode: Literal["score", "rank"] = Field(
        "score", description="judge: a call for each completion, or one that ranks all of a prompt's."
    )
    explain: bool = Field(True, description="judge: it gives its reasons before its verdict.")

    label: str | None = Field(None, max_length=256, description="model: the class whose probability is the reward.")
    dtype: Dtype | None = Field(None, description="model: the type it computes in.")

    @property
    def key(self) -> str:
        """The name that it is logged under."""
        return self.name or (self.function.rpartition(":")[2] if self.function else self.type)

    @property
    def errors_are_ours(self) -> bool:
        """A failed sandbox or judge says nothing about a completion, which is left out unless errorScore is set."""
        return self.type in ("code", "judge") and "error_score" not in self.model_fields_set

    @property
    def timeout(self) -> float:
        return self.timeout_seconds or (10.0 if self.type in ("math", "code") else 60.0)

    @model_validator(mode="after")
    def _check_fields_of_type(self) -> Self:
        for field in sorted(self.model_fields_set - FIELDS[self.type] - {"type", "name", "weight"}):
            users = ", ".join(kind for kind, fields in FIELDS.items() if field in fields)
            raise FieldError(to_camel(field), f"{self.type} rewards have no such field. Remove it; it is for {users}.")
        if self.type == "python" and not self.function:
            raise FieldError("function", "is required. Name it as `module:attribute`, such as my_rewards:brevity.")
        if self.type == "http":
            self.check_url("http://grader/score")
        if self.type == "judge":
            self.check_api()
            if not (self.rubric or "").strip():
                raise FieldError("rubric", "is required. Tell the judge what makes a completion good.")
            for name in sorted(self.args.keys() & {"model", "messages", "stream"}):
                raise FieldError(f"args.{name}", "the judge sets it. Remove it.")
        if self.type == "model" and not self.has_source:
            raise FieldError("path", "is required. Give a hub name or a folder, or use fromJob.")
        return self
