"""Finds out how a model's images can be packed, by showing some to a miniature of it both ways."""

import io
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import PIL.Image
import torch

from rljob_api.errors import UserError
from rljob_worker.core.records import Image
from rljob_worker.modeling.fitness import Twins, trial
from rljob_worker.modeling.loading import load_config
from rljob_worker.modeling.miniature import VOCABULARY
from rljob_worker.modeling.processor import load_processor, open_image, pixel_inputs
from rljob_worker.modeling.row import Input
from rljob_worker.modeling.vision import Sight


def sight_of(model: Any, folder: Path) -> Sight:
    return Sight(model, partial(pixel_inputs, load_processor(folder)), _is_mutual(folder))


@cache
def _is_mutual(folder: Path) -> bool:
    config, processor = load_config(folder), load_processor(folder)
    with trial():
        twins = Twins(config, with_tower=True)
        sight = Sight(twins.ours, partial(pixel_inputs, processor))
        wide, tall = _noise(96, 32), _noise(32, 96)
        shown = [_shown(processor, images, config.image_token_id, sight) for images in ((wide,), (tall, wide), ())]
        for mutual in (False, True):
            try:
                twins.compare([each for each, _ in shown], [more for _, more in shown], replace(sight, mutual=mutual))
                return mutual
            except Exception as error:
                cause = str(error)
    raise UserError(
        f"a {config.model_type} model cannot be trained on images: packed, it is not itself ({cause[:200]}). "
        "Use one such as Qwen3.5, Gemma 3 or SmolVLM.",
        "InvalidModel",
    )


def _noise(width: int, height: int) -> Image:
    file = io.BytesIO()
    PIL.Image.fromarray(torch.randint(256, (height, width, 3), dtype=torch.uint8).numpy()).save(file, "PNG")
    return Image(file.getvalue())


def _shown(processor: Any, images: tuple[Image, ...], placeholder: int, sight: Sight) -> tuple[Input, dict[str, Any]]:
    """The processor's own inputs, with the tokens folded into the miniature's vocabulary."""
    text = "Look:" + "".join(f"{processor.image_token} and" for _ in images) + " tell me what you see."
    pictures = [list(map(open_image, images))] if images else None
    keywords = dict(processor(text=[text], images=pictures, return_tensors="pt"))
    ids = keywords.pop("input_ids")[0]
    others = torch.tensor([token for token in range(VOCABULARY) if token != sight.placeholder])
    return Input(torch.where(ids == placeholder, sight.placeholder, others[ids % len(others)]), images), keywords
