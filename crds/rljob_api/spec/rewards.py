"""`spec.rewards`: what scores a completion."""

from typing import Any, Literal

from pydantic import Field

from rljob_api.spec.base import ImportPath
from rljob_api.spec.models import Dtype, ModelSource


class RewardSpec(ModelSource):
    type: Literal["math", "python", "model", "http"] = Field(description="The kind of reward.")
    name: str | None = Field(None, max_length=63, description="Its name in metrics.")
    weight: float = Field(1.0, description="Its weight in the sum.")
    timeout_seconds: float = Field(60.0, gt=0, description="How long one call may take.")
    function: ImportPath | None = Field(None, description="python: the function, as `module:attribute`.")
    signature: Literal["trl", "verl"] | None = Field(None, description="python: how the function is called.")
    args: dict[str, Any] = Field({}, description="python: further keyword arguments.")
    url: str | None = Field(None, max_length=2048, description="http: where completions are posted.")
    label: str | None = Field(None, max_length=256, description="model: the class whose probability is the reward.")
    dtype: Dtype | None = Field(None, description="model: the type it computes in.")

    @property
    def key(self) -> str:
        """The name that it is logged under."""
        return self.name or (self.function.rpartition(":")[2] if self.function else self.type)
