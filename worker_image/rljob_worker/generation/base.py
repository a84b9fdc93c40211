"""The Generator interface: token ids in; token ids, log-probabilities and versions out."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any, Literal, Protocol

from pydantic import PlainSerializer, PlainValidator

from rljob_worker.core.records import Image


def _binary(typecode: str) -> tuple[Any, ...]:
    """In a message, an array is its bytes."""

    def read(value: Any) -> array:
        try:
            return array(typecode, value)
        except (TypeError, OverflowError) as error:
            raise ValueError(error) from None

    return PlainValidator(read), PlainSerializer(lambda values: read(values).tobytes(), bytes)


_INTEGERS, _SHORTS, _FLOATS = _binary("i"), _binary("h"), _binary("f")


@dataclass(frozen=True)
class Sampling:
    """`stop_token_ids` is complete: it includes the model's end tokens. The token that ends a completion is kept."""

    max_new_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    stop_token_ids: tuple[int, ...] = ()
    stop: tuple[str, ...] = ()


@dataclass(frozen=True)
class Request:
    """One sample. `generated` is what it had when it was interrupted; it counts toward `max_new_tokens`."""

    prompt: Annotated[Sequence[int], *_INTEGERS]
    seed: int
    sampling: Sampling
    generated: Annotated[Sequence[int], *_INTEGERS] = ()
    keep: bool = False  # a later request is likely to start with this one's tokens, so they should stay in the cache
    images: tuple[Image, ...] = ()  # those whose placeholders are in `prompt`
    experts_from: int | None = None  # the first position whose experts are wanted


@dataclass
class Completion:
    """The tokens after the request's own. A log-probability is after temperature and before top-p or top-k."""

    token_ids: Annotated[array, *_INTEGERS] = field(default_factory=partial(array, "i"))
    logprobs: Annotated[array, *_FLOATS] = field(default_factory=partial(array, "f"))
    versions: Annotated[array, *_INTEGERS] = field(default_factory=partial(array, "i"))
    finish: Literal["stop", "length", "interrupted"] = "interrupted"
    # If it has any token: [positions, layers with experts, choices], from `experts_from` up to its last but one.
    experts: Annotated[array, *_SHORTS] = field(default_factory=partial(array, "h"))


class Generator(Protocol):
    async def generate(self, requests: list[Request]) -> list[Completion]:
        """Samples that share a prompt go in one call, so that it is computed once."""
