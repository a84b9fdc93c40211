"""`spec.data`: the rows that a job trains and evaluates on."""

from typing import Any, Literal

from pydantic import Field

from rljob_api.spec.base import Section


class DataSource(Section):
    path: str = Field(min_length=1, max_length=2048, description="A hub name, URL, file, folder or glob.")
    name: str | None = Field(None, max_length=63, description="Its name in metrics. Left out: taken from the path.")
    subset: str | None = Field(None, max_length=256, description="A hub dataset's configuration.")
    split: str | None = Field(None, max_length=256, description="A hub dataset's or a folder's split.")
    columns: dict[str, str] = Field({}, description="Which of the source's columns holds each of ours.")
    limit: int | None = Field(None, ge=1, description="Use only this many rows, from the start.")


class DataSpec(Section):
    train: list[DataSource] = Field([], max_length=64, description="The sources to train on, joined in this order.")
    eval: list[DataSource] = Field([], max_length=64, description="Held-out sources, each reported on its own.")
    shuffle: bool = Field(True, description="Visit the training rows in a new order each epoch.")
    prompt_template: str | None = Field(
        None, max_length=65536, description="Builds the prompt from the row's columns, each named as {column}."
    )
    system_prompt: str | None = Field(None, max_length=65536, description="For conversations that have none.")
    chat_template_args: dict[str, Any] = Field({}, description="Passed to the tokenizer's chat template.")
    max_tokens: int | None = Field(None, ge=2, description="The longest row. Left out: what fits the model's context.")
    overlong: Literal["drop", "truncate", "fail"] = Field("drop", description="What happens to a longer row.")
    last_batch: Literal["keep", "drop"] = Field("keep", description="What happens to an epoch's last, short batch.")
