"""Checks requests against the model before a backend sees them: a bad one must not take the others down."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from rljob_api.dimensions import Dimensions
from rljob_api.model_parts import Layer
from rljob_worker.generation.backend import InvalidRequest
from rljob_worker.generation.base import Request

_OTHER_MEDIA = ("video_token_id", "video_token_index", "audio_token_id", "boi_token_id", "boi_token_index")


@dataclass(frozen=True)
class ModelLimits:
    vocabulary: float
    context: float
    placeholder: int | None = None  # the token that stands for a part of an image
    stack: tuple[Layer, ...] = ()
    other_media: tuple[int, ...] = ()  # tokens that a server reads as a further image, a video or a sound

    @classmethod
    def read(cls, folder: Path) -> Self:
        """From the JSON itself, since transformers would bring torch into the process that answers probes."""
        config = json.loads((folder / "config.json").read_bytes())
        sizes, placeholder = Dimensions.read(config), config.get("image_token_id", config.get("image_token_index"))
        other_media = tuple(config[name] for name in _OTHER_MEDIA if isinstance(config.get(name), int))
        config |= config.get("text_config") or {}
        context = config.get("max_position_embeddings") or config.get("n_positions")
        return cls(
            config.get("vocab_size") or math.inf,
            context or math.inf,
            placeholder,
            sizes.stack if sizes else (),
            other_media,
        )

    def room(self, request: Request) -> int:
        """How many more tokens it may get."""
        return int(min(request.sampling.max_new_tokens, self.context - len(request.prompt))) - len(request.generated)

    def check(self, request: Request) -> None:
        sampling, tokens = request.sampling, np.concatenate([request.prompt, request.generated])
        if not request.prompt:
            raise InvalidRequest("the prompt is empty.")
        if tokens.min() < 0 or tokens.max() >= self.vocabulary:
            raise InvalidRequest(f"a token id is outside the model's vocabulary of {self.vocabulary}.")
        if self.room(request) < 1:
            raise InvalidRequest(
                f"a prompt of {len(request.prompt)} tokens with {len(request.generated)} generated has no room for "
                f"more, in a context of {self.context} and with maxNewTokens {sampling.max_new_tokens}."
            )
        if not (0 <= sampling.temperature < math.inf and 0 < sampling.top_p <= 1 and 0 <= sampling.top_k < 1 << 31):
            raise InvalidRequest("temperature and top-k must be at least 0, and top-p above 0 and at most 1.")
        if not 0 <= request.seed < 1 << 63:
            raise InvalidRequest("the seed must be at least 0 and below 2**63.")
        if request.images and self.placeholder not in request.prompt:
            raise InvalidRequest("it has images, but the model sees none, or the prompt has no place for them.")
        if not 0 <= (request.experts_from or 0) < len(tokens):
            raise InvalidRequest(f"experts are wanted from position {request.experts_from} of {len(tokens)} tokens.")
