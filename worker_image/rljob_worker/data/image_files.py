"""Gets an image's bytes from where a row says that they are, and checks them against the limits."""

import base64
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, BinaryIO
from urllib.parse import unquote, unquote_to_bytes

import PIL.ExifTags
import PIL.Image

from rljob_worker.core.pictures import FORMATS, as_seen, header_of
from rljob_worker.core.records import Image
from rljob_worker.data.problems import BadRow
from rljob_worker.data.sources import Source

MAX_IMAGE_BYTES = 20 << 20
MAX_PIXELS = 64_000_000
MAX_ASPECT = 200  # a processor that scales the shorter side up would fill the memory with the longer one
_TOO_MANY_PIXELS = f"over the limit of {MAX_PIXELS // 10**6} million pixels. Scale it down."
_SIDEWAYS = (5, 6, 7, 8)


@dataclass(frozen=True)
class Surroundings:
    """Where a record was read. A relative path starts at its file's folder, or else at the working directory."""

    source: Source
    where: str

    def is_file(self, path: str) -> bool:
        return self._local(path) is not None

    def read(self, given: Any, name: str) -> Image:
        if isinstance(given, str):
            given = _decoded(given, name) if given[:5].lower() == "data:" else self._content(given.strip(), name)
        if not isinstance(given, bytes):
            raise BadRow(f"{name} is no image. Give a file's path, a data: URL, or an object with `bytes` or `path`.")
        if len(given) > MAX_IMAGE_BYTES:
            raise BadRow(f"{name} is larger than {MAX_IMAGE_BYTES >> 20} MiB. Scale it down, or save it as a JPEG.")
        image = Image(given)
        with _explained(name):
            width, height = header_of(image).size
        if width * height > MAX_PIXELS:
            raise BadRow(f"{name} is {width} by {height}, {_TOO_MANY_PIXELS}")
        if max(width, height) > MAX_ASPECT * min(width, height):
            raise BadRow(f"{name} is {width} by {height}: one side is over {MAX_ASPECT} times the other. Crop it.")
        return image

    def _content(self, path: str, name: str) -> bytes:
        path = unquote(path.removeprefix("file://")) if path.startswith("file://") else path
        if "://" in path:
            raise BadRow(
                f"{name} is a URL, and images are not downloaded. Put the file beside the data and give its path, or "
                "write it as a data: URL. If the model need not see it, set data.ignoreImages."
            )
        try:
            if self.source.is_stored and not os.path.isabs(path):
                return self.source.read_beside(self.where, path, MAX_IMAGE_BYTES + 1)
            if (file := self._local(path)) is None:
                raise FileNotFoundError
            with open(file, "rb") as opened:
                return opened.read(min(os.path.getsize(file), MAX_IMAGE_BYTES + 1))
        except FileNotFoundError:
            raise BadRow(
                f"{name}, `{path[:200]}`, is no file. A relative path starts at the data file's folder. "
                "If the model need not see it, set data.ignoreImages."
            ) from None
        except PermissionError:
            raise BadRow(f"{name}, `{path[:200]}`, may not be read. Check its access.") from None

    def _local(self, path: str) -> str | None:
        place = self.where.rpartition(", ")[0]
        folders = (place if os.path.isdir(place) else os.path.dirname(place), "")
        paths = (os.path.join(folder, os.path.expanduser(path)) for folder in folders if "\0" not in path)
        return next(filter(os.path.isfile, paths), None)


def upright_size(image: Image, name: str) -> tuple[int, int]:
    """Decodes it, since only that shows that a file is whole. A JPEG is decoded at an eighth of its size."""
    with _explained(name):
        opened = header_of(image)
        if opened.format not in ("JPEG", "MPO"):
            return as_seen(opened).size
        (width, height), orientation = opened.size, opened.getexif().get(PIL.ExifTags.Base.Orientation)
        opened.draft(None, (1, 1))
        as_seen(opened)
        return (height, width) if orientation in _SIDEWAYS else (width, height)


class ImageStore:
    """Images in one file, each once."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._end = file, 0
        self._starts: dict[bytes, int] = {}

    def add(self, image: Image) -> tuple[int, int]:
        """Its start and its size."""
        if image.digest not in self._starts:
            self._starts[image.digest] = self._end
            self._end += self._file.write(image.data)
            self._file.flush()
        return self._starts[image.digest], len(image.data)


def _decoded(url: str, name: str) -> bytes:
    kind, _, content = url.partition(",")
    try:
        return base64.b64decode(content + "==") if kind.lower().endswith(";base64") else unquote_to_bytes(content)
    except ValueError:
        raise BadRow(f"{name} is neither an image's bytes nor valid base64. Write it again.") from None


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except PIL.Image.DecompressionBombError:
        raise BadRow(f"{name} is {_TOO_MANY_PIXELS}") from None
    except PIL.UnidentifiedImageError:
        raise BadRow(f"{name} is broken, or none of {', '.join(FORMATS)}. Save it as one of them.") from None
    except Exception as error:  # Pillow's readers raise errors of many kinds
        raise BadRow(f"{name} is broken ({str(error) or type(error).__name__}). Replace it.") from None
