"""Whether a model has an embedding for every token of a tokenizer."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Self

from rljob_api.backends import sizes_named
from rljob_api.errors import ManifestError


@dataclass(frozen=True)
class Vocabulary:
    size: int
    needed: int  # by any text. Added tokens come only where a text spells them out, and some models leave a few out

    @classmethod
    def of(cls, ids: Collection[int], added: Collection[int], always: Collection[int | None] = ()) -> Self:
        """`always` are added tokens that come without being spelt out, as the end token does."""
        needed = {*set(ids).difference(added), *(token for token in always if token is not None)}
        return cls(max({*ids, *added}, default=-1) + 1, max(needed, default=-1) + 1)

    def check(self, field: str, config: Mapping[str, Any]) -> list[str]:
        embeddings = embeddings_of(config)
        if embeddings is None or self.size <= embeddings:
            return []
        if self.needed > embeddings:
            raise self.refusal(field, embeddings)
        return [f"{self._sizes(field, embeddings)} The job fails if a row or the chat template has one of the others."]

    def refusal(self, field: str, embeddings: int, more: str = "") -> ManifestError:
        return ManifestError(
            f"{self._sizes(field, embeddings)}{more} Use the tokenizer that belongs to the model, or save the model "
            f"after `resize_token_embeddings({self.size})`."
        )

    def _sizes(self, field: str, embeddings: int) -> str:
        return f"{field}: the tokenizer has {self.size} tokens, but the model has embeddings for only {embeddings}."


def embeddings_of(config: Mapping[str, Any]) -> int | None:
    return sizes_named(config, ("vocab_size",)).get("vocab_size")
