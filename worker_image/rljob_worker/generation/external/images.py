"""A prompt's images for a maker's server, which puts in the placeholders itself. It brings torch with it."""

import base64
import io
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
import PIL.Image

from rljob_worker.core.records import Image
from rljob_worker.generation.backend import InvalidRequest
from rljob_worker.generation.base import Request
from rljob_worker.generation.external.dialect import Shown
from rljob_worker.modeling.processor import load_processor, open_image, processed

_REMEMBERED_IMAGES = 64  # a group's requests come together


class Images:
    """With `only_repeats`, a server makes a run of placeholders out of one. Else it adds the marks around it too."""

    def __init__(self, folder: Path, trust_remote_code: bool, placeholder: int, only_repeats: bool) -> None:
        self._processor = None if only_repeats else load_processor(folder, trust_remote_code)
        self._placeholder = placeholder
        self._prepared = lru_cache(_REMEMBERED_IMAGES)(self._prepare)

    def show(self, request: Request) -> Shown:
        urls, layouts = zip(*map(self._prepared, request.images), strict=True)
        if self._processor is None:
            return Shown(self._without_repeats(request.prompt), urls)
        prompt, start = list(request.prompt), 0
        for layout in layouts:
            start = self._take_out(layout, prompt, start)
        return Shown(prompt, urls)

    def _prepare(self, image: Image) -> tuple[str, list[int]]:
        """The pixels that the trainer sees, since servers treat orientation and transparency in their own ways."""
        try:
            picture = open_image(image)
        except (OSError, ValueError, SyntaxError, PIL.Image.DecompressionBombError) as error:
            raise InvalidRequest(f"an image cannot be read: {error}") from None
        picture.info.clear()
        picture.save(file := io.BytesIO(), "PNG", compress_level=1)
        layout = list(processed(self._processor, [picture])["input_ids"][0]) if self._processor else []
        return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}", layout

    def _without_repeats(self, prompt: Sequence[int]) -> list[int]:
        tokens = np.asarray(prompt)
        repeats = (tokens == self._placeholder) & (np.diff(tokens, prepend=-1) == 0)
        return list(tokens[~repeats].tolist())

    def _take_out(self, layout: list[int], prompt: list[int], start: int) -> int:
        """Puts the one token that stood for an image back in place of its layout. Returns the position after it."""
        assert self._processor
        tokenizer, written = self._processor.tokenizer, self._processor.image_token
        # Blank lines at its edges may have merged with the text's own, so only what lies between them is looked for.
        solid = [
            number
            for number, token in enumerate(layout)
            if token == self._placeholder or tokenizer.decode(token).strip()
        ]
        core = layout[solid[0] : solid[-1] + 1]
        places = (
            at for at in range(start, len(prompt)) if prompt[at] == core[0] and prompt[at : at + len(core)] == core
        )
        if (found := next(places, None)) is None:
            raise InvalidRequest("the prompt's placeholders are not those that the processor makes of its images.")
        begin, end = max(found - solid[0], 0), found + len(layout) - solid[0]
        before = tokenizer.decode(prompt[begin:found]).removesuffix(tokenizer.decode(layout[: solid[0]]))
        after = tokenizer.decode(prompt[found + len(core) : end]).removeprefix(
            tokenizer.decode(layout[solid[-1] + 1 :])
        )
        lead, rest = (tokenizer.encode(text, add_special_tokens=False) for text in (before + written, after))
        prompt[begin:end] = lead + rest
        return begin + len(lead)
