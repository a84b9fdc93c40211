"""A vision-language model's processor: from image files to the tensors that its forward takes."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import PIL.Image
import transformers
from torch import Tensor

from rljob_api.errors import UserError
from rljob_worker.core.pictures import open_image
from rljob_worker.core.records import Image
from rljob_worker.modeling.loading import explained, load_config

# SmolVLM2's lays images out as Idefics3's does, and needs a further package only to number a video's frames.
_STAND_INS = {"SmolVLMProcessor": "Idefics3Processor"}
_PER_TOKEN = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")


@cache
def load_processor(folder: Path, trust_remote_code: bool = False) -> Any:
    """Without its part for videos, which would need torchvision."""
    config = load_config(folder, trust_remote_code)
    kind = transformers.PROCESSOR_MAPPING.get(type(config), None)
    with explained(folder, "image processor"):
        try:
            loader = transformers.AutoProcessor if kind is None else _without_video(kind)
            processor = loader.from_pretrained(folder, trust_remote_code=trust_remote_code)
        except ImportError as error:
            raise ValueError(f"{' '.join(str(error).split())} Add the package to spec.packages.") from None
    if getattr(processor, "image_processor", None) is None or not getattr(processor, "image_token", None):
        raise UserError(f"the model in {folder} has no processor that puts images into a text.", "InvalidModel")
    return processor


def _without_video(kind: Any) -> Any:
    kind = getattr(transformers, _STAND_INS[kind.__name__]) if kind.__name__ in _STAND_INS else kind
    parts = [part for part in kind.get_attributes() if part != "video_processor"]
    if parts == kind.get_attributes():
        return kind
    return type(kind.__name__, (kind,), {"get_attributes": classmethod(lambda _: parts), "__module__": kind.__module__})


def processed(processor: Any, pictures: Sequence[PIL.Image.Image], **options: Any) -> Any:
    """All that the processor makes of these pictures, in a text that is only their placeholders."""
    text = processor.image_token * len(pictures)
    return processor(text=[text], images=[list(pictures)], add_special_tokens=False, **options)


def pixel_inputs(processor: Any, images: Sequence[Image]) -> dict[str, Tensor]:
    """The forward's keywords for one row of tokens that holds these images in this order. None is per token."""
    if not images:
        return {}
    inputs = processed(processor, [open_image(image) for image in images], return_tensors="pt")
    return {name: value for name, value in inputs.items() if name not in _PER_TOKEN and isinstance(value, Tensor)}
