"""Gives a reward function a row's images as TRL does: as PIL images, in their columns and in the prompt."""

from typing import Any

from rljob_worker.core.pictures import open_image
from rljob_worker.core.records import Image
from rljob_worker.data.values import with_images, with_places


def with_pictures(row: dict[str, Any]) -> dict[str, Any]:
    pictures = [open_image(Image(data)) for data in row["images"]]
    remaining = iter(pictures)

    def parts(pieces: list[str]) -> list[dict[str, Any]]:
        found: list[dict[str, Any]] = []
        for index, piece in enumerate(pieces):
            found += [{"type": "image", "image": next(remaining)}] if index else []
            found += [{"type": "text", "text": piece}] if piece or len(pieces) == 1 else []
        return found

    prompt = row["prompt"]
    prompt = prompt if isinstance(prompt, str) else with_places(prompt, "prompt", row["image_places"], parts)
    return row | {"prompt": prompt, "columns": with_images(row["columns"], pictures)}
