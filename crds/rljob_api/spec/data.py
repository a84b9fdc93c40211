"""`spec.data`: the rows that a job trains and evaluates on."""

import re
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, model_validator

from rljob_api.errors import suggest
from rljob_api.spec.base import FieldError, Section

METRIC_NAME_PATTERN = r"^[A-Za-z0-9_][A-Za-z0-9_.-]*$"
MAX_NAME_LENGTH = 63
TEXT_COLUMNS = ("prompt", "completion", "chosen", "rejected", "answer", "messages", "system", "text")
COLUMNS = (*TEXT_COLUMNS, "tools", "label", "tests", "inputs", "outputs", "images")
SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".txt")

# {column} is filled in and {{text}} gives {text}. \boxed{...} shows the model a format, so it must not leak the answer.
TEMPLATE_PART = re.compile(r"\{(?P<escaped>\{[^{}]*\})\}|(?<!\\boxed)\{(?P<column>[^\W\d][\w .-]*)\}")


class DataSource(Section):
    path: str = Field(min_length=1, max_length=2048, description="A hub name, URL, file, folder or glob.")
    name: str | None = Field(
        None,
        max_length=MAX_NAME_LENGTH,
        pattern=METRIC_NAME_PATTERN,
        description="Its name in metrics. Left out: from the path.",
    )
    subset: str | None = Field(None, max_length=256, description="A hub dataset's configuration.")
    split: str | None = Field(
        None,
        max_length=256,
        description="A hub dataset's or a folder's split. Left out: train, or validation or test under data.eval.",
    )
    revision: str | None = Field(None, max_length=256, description="A hub dataset's branch, tag or commit.")
    columns: dict[str, str] = Field(
        {},
        description="Which of the source's columns holds each of ours, such as {prompt: problem}. "
        f"Ours are {', '.join(COLUMNS)}. A dot reaches into a nested column.",
    )
    limit: int | None = Field(None, ge=1, description="Use only this many rows, from the start.")
    weight: float | None = Field(
        None,
        gt=0,
        description="Under data.train: its share of the rows that are drawn, in proportion to the other sources'. "
        "Left out everywhere: each row is drawn once an epoch.",
    )
    rewards: list[Annotated[str, Field(max_length=MAX_NAME_LENGTH)]] | None = Field(
        None, min_length=1, max_length=32, description="The names of the rewards that score its rows. Left out: all."
    )

    @property
    def is_url(self) -> bool:
        return "://" in self.path

    @property
    def is_local(self) -> bool:
        """Whether the path can only mean files on this machine. `a/b` may be a folder or a hub name."""
        like_hub_name = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", self.path)
        return not self.is_url and (not like_hub_name or self.path.lower().endswith((*SUFFIXES, ".gz")))

    @property
    def default_name(self) -> str:
        path = PurePosixPath(urlsplit(self.path).path if self.is_url else self.path)
        stems = (re.sub(r"[^\w-]+", "", part.split(".")[0]).strip("-_") for part in reversed(path.parts))
        return next(filter(None, stems), "data")

    @model_validator(mode="after")
    def _check_columns_and_url(self) -> Self:
        for ours, theirs in self.columns.items():
            if ours not in COLUMNS:
                fix = f"Write it as `{theirs}: {ours}`." if theirs in COLUMNS else suggest(ours, COLUMNS)
                raise FieldError(f"columns.{ours}", f"is not one of our columns. {fix}")
        try:
            urlsplit(self.path if self.is_url else "")
        except ValueError as error:
            raise FieldError("path", f"is not a URL: {error}.") from None
        return self


class RetireSolved(Section):
    visits: int = Field(2, ge=1, description="A row is retired once it has been solved so many times in a row.")
    reward: float = Field(1.0, description="A row is solved when all of its completions get at least this reward.")


class DataSpec(Section):
    train: list[DataSource] = Field([], max_length=64, description="The sources to train on, joined in this order.")
    eval: list[DataSource] = Field([], max_length=64, description="Held-out sources, each reported on its own.")
    shuffle: bool = Field(True, description="Visit the training rows in a new order each epoch.")
    prompt_template: str | None = Field(
        None, max_length=65536, description="Builds the prompt from the row's columns, each named as {column}."
    )
    system_prompt: str | None = Field(None, max_length=65536, description="For rows that have none.")
    apply_chat_template: bool = Field(
        True,
        description="Make a plain-text prompt a user's turn, if the tokenizer has a chat template. "
        "false continues the text as it is, as TRL does. Conversations always go through the template.",
    )
    chat_template: str | None = Field(
        None,
        max_length=65536,
        description="A Jinja chat template in place of the tokenizer's, or the path of its file. The result keeps it.",
    )
    chat_template_args: dict[str, Any] = Field({}, description="Passed to the chat template, as enable_thinking is.")
    processor_args: dict[str, Any] = Field(
        {}, description="With images: settings of the model's processor, such as max_pixels. The result keeps them."
    )
    max_tokens: int | None = Field(
        None,
        ge=2,
        description="The longest row, without what is sampled. Left out: the model's context, less maxNewTokens.",
    )
    overlong: Literal["drop", "truncate", "fail"] = Field("drop", description="What happens to a longer row.")
    bad_rows: Literal["fail", "drop"] = Field(
        "fail", description="What happens to a row that lacks what the algorithm needs."
    )
    ignore_images: bool = Field(False, description="Take `image` and `images` for ordinary columns, and show no image.")
    last_batch: Literal["keep", "drop"] = Field("keep", description="What happens to an epoch's last, short batch.")
    retire_solved: RetireSolved | None = Field(None, description="Stop drawing training rows that are always solved.")

    @property
    def chat_template_file(self) -> str | None:
        """Text without Jinja's tags cannot be a template."""
        return self.chat_template if self.chat_template and not re.search(r"\{[{%]", self.chat_template) else None

    @model_validator(mode="after")
    def _check_template_and_names(self) -> Self:
        template = self.prompt_template
        if template is not None and not any(part["column"] for part in TEMPLATE_PART.finditer(template)):
            raise FieldError("promptTemplate", "names no column, so all prompts would be equal. Add one, as {prompt}.")
        for role in ("train", "eval"):
            names = [source.name for source in getattr(self, role)]
            for index, name in enumerate(names):
                if name and name in names[:index]:
                    raise FieldError(f"{role}[{index}].name", f"two sources are named `{name}`. Name them apart.")
        return self

    @model_validator(mode="after")
    def _check_weights(self) -> Self:
        for index in (index for index, source in enumerate(self.eval) if source.weight):
            raise FieldError(f"eval[{index}].weight", "every held-out row is evaluated once. Remove it.")
        if any(source.weight for source in self.train):
            for index in (index for index, source in enumerate(self.train) if not source.weight):
                raise FieldError(f"train[{index}].weight", "is required, since another source has one. Add it.")
            if "last_batch" in self.model_fields_set:
                raise FieldError("lastBatch", "with weights every batch is full. Remove it.")
        return self
