"""How a model's text stands for images: each becomes the run of placeholders that its processor would write."""

import functools
import re
from collections.abc import Hashable
from dataclasses import replace
from pathlib import Path
from typing import Any

import PIL.Image

from rljob_api.errors import UserError
from rljob_worker.core.records import Row
from rljob_worker.data.chat import Span
from rljob_worker.data.image_files import upright_size
from rljob_worker.data.image_places import image_name
from rljob_worker.data.problems import BadRow
from rljob_worker.data.values import IMAGE_PLACE, SEAM, with_places
from rljob_worker.modeling.processor import load_processor, processed

_IMAGE_MARK = re.compile(r"[<\[]\S*(image|img|video|vision)\S*[>\]]", re.IGNORECASE)


class Sight:
    def __init__(self, tokenizer: Any, trust_remote_code: bool) -> None:
        self._tokenizer = tokenizer
        self._processor = processor = load_processor(Path(tokenizer.name_or_path), trust_remote_code)
        self.chat_template: Any = processor.chat_template
        self.description = [type(processor.image_processor).__name__, processor.to_dict()]
        tokens = {processor.image_token, *filter(_IMAGE_MARK.fullmatch, tokenizer.get_added_vocab())}
        self.mark_ids = set(tokenizer.convert_tokens_to_ids(list(tokens)))
        self._spelled = re.compile(f"(?=(?:{'|'.join(map(re.escape, tokens))})).")
        self._written: dict[Hashable, str] = {}
        self._size_of = functools.lru_cache(maxsize=1)(_sizes_of)  # a pair asks twice

    def marked(self, value: Any) -> Any:
        """With a seam within each placeholder that its text spells, so that this stays text."""
        if isinstance(value, str):
            return self._spelled.sub(rf"\g<0>{SEAM}", re.sub(f"[{SEAM}{IMAGE_PLACE}]", "\ufffd", value))
        if isinstance(value, dict):
            return {key: self.marked(item) for key, item in value.items()}
        return list(map(self.marked, value)) if isinstance(value, list) else value

    def shown(self, row: Row, name: str, text: Any) -> Any:
        """The row's prompt or its reply, with its images' places."""

        def joined(pieces: list[str]) -> str:
            return IMAGE_PLACE.join(map(self.marked, pieces))

        placed = with_places(text, name, row.image_places, joined)
        if isinstance(placed, str):
            return placed
        return [self.marked(turn | {"content": ""}) | {"content": turn["content"]} for turn in placed]

    def for_template(self, row: Row) -> Row:
        read = {name: cell for name, cell in row.columns.items() if name.strip().lower() in ("tools", "functions")}
        return replace(row, prompt=self.shown(row, "prompt", row.prompt), columns=row.columns | self.marked(read))

    def expanded(self, row: Row, text: str, spans: list[Span]) -> tuple[str, list[Span], list[Span]]:
        """The text with each image's placeholders, the same spans in that, and the images' own."""
        token = self._processor.image_token
        first, *rest = text.split(token)
        if len(rest) != len(row.images):
            raise BadRow(
                f"the chat template writes {token} {len(rest)} times for its {len(row.images)} images. Move them to a "
                "user's turn, or set data.chatTemplate to one that shows image parts."
            )
        text, images = first, []
        for size, after in zip(self._size_of(row.images), rest, strict=True):
            written = self._placeholders(*size)
            growth, start = len(written) - len(token), len(text)
            spans = [(begin + growth * (begin > start), end + growth * (end > start)) for begin, end in spans]
            images.append((start, start + len(written)))
            text += written + after
        return text, spans, images

    def _placeholders(self, width: int, height: int) -> str:
        """One blank picture is processed for each layout, and none of the rows' own."""
        try:
            if (key := self._layout(width, height)) not in self._written:
                ids = processed(self._processor, [PIL.Image.new("RGB", (width, height))])["input_ids"][0]
                self._written[key] = self._as_text(list(ids))
        except ValueError as error:
            raise BadRow(f"the model's processor refuses an image of {width} by {height}: {error}") from None
        return self._written[key]

    def _layout(self, width: int, height: int) -> Hashable:
        """Equal for two sizes only if their placeholders are. The tests compare each shortcut with the processor."""
        images = self._processor.image_processor
        kind = type(images).__name__.removesuffix("Pil")
        tiled = kind in ("Idefics3ImageProcessor", "SmolVLMImageProcessor")
        whole_tiles = tiled and images.size["longest_edge"] % images.max_image_size["longest_edge"] == 0
        if (whole_tiles or kind == "Qwen2VLImageProcessor") and images.do_resize:
            counted: Hashable = images.get_number_of_image_patches(height, width, {})
            return counted
        if kind == "Gemma3ImageProcessor" and not images.do_pan_and_scan:
            return None
        if kind in ("CLIPImageProcessor", "LlavaImageProcessor") and images.do_center_crop:
            return None
        return width, height

    def _as_text(self, ids: list[int]) -> str:
        text: str = self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        if self._tokenizer.encode(text, add_special_tokens=False) != ids:
            raise UserError("spec.models.actor: its processor and its tokenizer write images differently.")
        return text


def _sizes_of(images: tuple[Any, ...]) -> list[tuple[int, int]]:
    return [upright_size(image, image_name(place, len(images))) for place, image in enumerate(images, 1)]
