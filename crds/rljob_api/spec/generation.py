"""The part of `spec.generation` that chooses and sets up what generates."""

from typing import Literal

from pydantic import Field

from rljob_api.allocation import GenerationBackend
from rljob_api.spec.base import Section


class GeneratorSpec(Section):
    backend: GenerationBackend | None = Field(
        None, description="What generates. Left out: the one in the allocation, or else hf, the built-in one."
    )
    args: list[str] = Field([], max_length=128, description="vllm, sglang: further command-line arguments.")
    weight_sync: Literal["http", "storage"] = Field("http", description="How servers get new weights.")
    max_cache_tokens: int | None = Field(
        None, ge=16, description="How many tokens' keys and values one generator may hold at once."
    )
