"""How a vision-language model takes images. Its own forward puts what its tower makes of them into the row."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from rljob_worker.core.records import Image
from rljob_worker.modeling.adapting import language_part

_GRIDS = "image_grid_thw"


@dataclass(frozen=True)
class Sight:
    model: Any  # only its config is read
    pixels: Callable[[Sequence[Image]], dict[str, Tensor]]
    mutual: bool = False  # whether an image's tokens also see its later ones

    @property
    def placeholder(self) -> int:
        token: int = self.model.config.image_token_id
        return token

    def span(self, tokens: Tensor) -> range:
        """From a sequence's first placeholder to its last."""
        found = (tokens == self.placeholder).nonzero()[:, 0]
        if not len(found):
            raise ValueError("a sequence has images, but no placeholder for them")
        return range(int(found[0]), int(found[-1]) + 1)

    def blocks(self, tokens: Tensor) -> tuple[range, ...]:
        """The runs of tokens that all see each other."""
        edges = pad((tokens == self.placeholder).int(), (1, 1)).diff().nonzero().view(-1, 2).tolist()
        return tuple(range(*ends) for ends in edges) if self.mutual else ()

    def positions(
        self, sequences: Sequence[tuple[Tensor, Sequence[Image]]], images: list[Image], pixels: dict[str, Tensor]
    ) -> list[Tensor] | None:
        """[axes, tokens] for each sequence, if the model has several axes. `pixels` are those of `images`."""
        if not hasattr(self.model.base_model, "get_rope_index"):
            return None
        rows = {image.digest: row for row, image in enumerate(images)}
        return [
            self.model.base_model.get_rope_index(
                tokens[None],
                mm_token_type_ids=(tokens[None] == self.placeholder).int() * bool(own),
                image_grid_thw=pixels[_GRIDS][[rows[image.digest] for image in own]],
            )[0][:, 0]
            for tokens, own in sequences
        ]


def tower_weights(model: Any) -> Iterator[nn.Parameter]:
    """The vision tower's and its projector's."""
    language = set(language_part(model).parameters())
    return (weight for weight in model.base_model.parameters() if weight not in language)


def recompute_tower(model: Any) -> None:
    """Its patches are many times the tokens that a micro-batch is measured in, so their activations are not kept."""
    language = set(language_part(model).modules())
    for layer in model.modules():
        if isinstance(layer, GradientCheckpointingLayer) and layer not in language:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False, preserve_rng_state=False)
