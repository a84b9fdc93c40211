"""`spec.sampling`: how completions are drawn. It means the same on every generation backend."""

from typing import Annotated

from pydantic import Field

from rljob_api.spec.base import Section


class SamplingSpec(Section):
    max_new_tokens: int = Field(256, ge=1, le=1 << 20, description="A completion is cut off after this many tokens.")
    temperature: float = Field(
        1.0, ge=0, description="Divides the logits. 0 takes the likeliest token, and is for evaluation only."
    )
    top_p: float = Field(1.0, gt=0, le=1, description="Sample among the likeliest tokens that add up to this share.")
    top_k: int = Field(0, ge=0, description="Sample among this many likeliest tokens. 0 is no limit.")
    stop_token_ids: list[Annotated[int, Field(ge=0)]] = Field(
        [], max_length=64, description="Tokens that end a completion, beside the model's own end tokens."
    )
    stop: list[Annotated[str, Field(min_length=1, max_length=256)]] = Field(
        [], max_length=16, description="Strings that end a completion. The token that completes one is kept."
    )
