"""Decodes image files. No torch here."""

import base64
import io

import numpy as np
import PIL.Image
import PIL.ImageFile
import PIL.ImageOps

from rljob_worker.core.records import Image

# Pillow's other readers are little used, and some of them start programs.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
_THUMBNAIL_SIDES = (192, 128, 96, 64, 32)


def header_of(image: Image) -> PIL.ImageFile.ImageFile:
    """It knows its size, and decodes its pixels only when they are asked for."""
    return PIL.Image.open(io.BytesIO(image.data), formats=FORMATS)


def open_image(image: Image) -> PIL.Image.Image:
    """Upright and in RGB, with white behind whatever is transparent. Of an animation, the first frame."""
    return as_seen(header_of(image))


def as_seen(opened: PIL.Image.Image) -> PIL.Image.Image:
    PIL.ImageOps.exif_transpose(opened, in_place=True)
    if opened.mode.startswith("I;16"):  # converting would clip it to white
        return PIL.Image.fromarray((np.asarray(opened) >> 8).astype(np.uint8)).convert("RGB")
    if opened.mode in ("F", "I"):
        raise ValueError("its pixels are 32-bit numbers, which have no known range")
    if opened.has_transparency_data:
        white = PIL.Image.new("RGBA", opened.size, "white")
        return PIL.Image.alpha_composite(white, opened.convert("RGBA")).convert("RGB")
    return opened.convert("RGB")


def thumbnail(image: Image, max_characters: int) -> str:
    """A JPEG, as a data: URL."""
    opened = header_of(image)
    opened.draft(None, (_THUMBNAIL_SIDES[0],) * 2)
    picture = as_seen(opened)
    picture.info.clear()  # a JPEG's comment would be written again
    for side in _THUMBNAIL_SIDES:
        picture.thumbnail((side, side))
        picture.save(file := io.BytesIO(), "JPEG", quality=70, optimize=True)
        if len(url := f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}") <= max_characters:
            break
    return url
