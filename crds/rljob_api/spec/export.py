"""`spec.export`: the form of the result, and where else it goes."""

from typing import Literal

from pydantic import Field

from rljob_api.spec.base import Section


class PushSpec(Section):
    repository: str = Field(
        max_length=193,
        pattern=r"^[A-Za-z0-9][\w.-]*/\w[\w.-]*$",
        description="A Hugging Face model repository, as owner/name. HF_TOKEN must be able to write it.",
    )
    private: bool = Field(True, description="Whether the repository is private, if the job creates it.")
    branch: str | None = Field(
        None, min_length=1, max_length=256, description="The branch, created if need be. Left out: the main one."
    )


class ExportSpec(Section):
    dtype: Literal["float32", "bfloat16", "float16"] = Field(
        "float32", description="The type of the trained weights in model/ and exports/."
    )
    merge_lora: bool = Field(
        True, description="Merge the adapters into the model. Otherwise only they are written, as peft loads them."
    )
    push: PushSpec | None = Field(None, description="Upload model/ to the Hugging Face hub at the end.")
