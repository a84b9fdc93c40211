"""Turns a row's text into token ids and loss masks. Training and `model` rewards share it, so they cannot differ."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rljob_api.spec.data import DataSpec
from rljob_worker.core.records import Row, Text, Tokens
from rljob_worker.data.chat import Chat, Span
from rljob_worker.data.conversations import as_plain_text, as_turns
from rljob_worker.data.cutting import around_images
from rljob_worker.data.notes import Notes
from rljob_worker.data.problems import BadRow
from rljob_worker.data.template import job_template
from rljob_worker.data.tools import tools_of
from rljob_worker.data.values import SEAM, as_on_a_cluster, by_lower_case, common_length

if TYPE_CHECKING:
    from rljob_worker.data.sight import Sight

# A key of tokenizer_config.json: how the job that produced this model wrote its rows.
FORMAT_KEY = "rljob_row_format"


def record_format(tokenizer: Any, data: DataSpec, all_verbatim: bool = False) -> None:
    """Keeps the job's settings in the tokenizer, which is saved with the trained model."""
    if template := job_template(data):
        tokenizer.chat_template = template
    tokenizer.init_kwargs[FORMAT_KEY] = {
        "apply_chat_template": data.apply_chat_template and not all_verbatim,
        "chat_template_args": as_on_a_cluster(data.chat_template_args),
    }


def leading_token(tokenizer: Any) -> int | None:
    """BOS, if the tokenizer starts every text with it."""
    first: int = tokenizer("a")["input_ids"][0]
    return first if first == tokenizer.bos_token_id else None


@dataclass(frozen=True)
class _Shown(Tokens):
    runs: tuple[range, ...] = ()  # each image's tokens


class Encoder:
    """Without `sight`, it leaves a row's images out."""

    def __init__(self, tokenizer: Any, sight: "Sight | None" = None) -> None:
        self.notes = Notes()  # of what does not reach the tokens
        settings = tokenizer.init_kwargs.get(FORMAT_KEY, {})
        self._tokenizer, self._sight = tokenizer, sight
        self._chat = Chat(tokenizer, settings.get("chat_template_args", {}), self.notes, sight is not None)
        self._wraps_text = bool(tokenizer.chat_template) and settings.get("apply_chat_template", True)
        first, self._bos = tokenizer("a")["input_ids"][0], leading_token(tokenizer)
        # BERT and its kin read one text between two marks.
        self.reads_whole_text = first == tokenizer.cls_token_id and tokenizer.sep_token_id is not None

    def prompt(self, row: Row) -> Tokens:
        row = self._sight.for_template(row) if self._sight else row
        if isinstance(row.prompt, str) and not self._wraps(row):
            return self._tokenize_bare(row, row.prompt, [])
        return self._tokenize(row, self._chat.prompt(as_turns(row.prompt, "user"), row), [])

    def completed(self, row: Row, reply: Text) -> Tokens:
        """The prompt and a reply, with a loss on the reply and its end token."""
        if self.reads_whole_text:
            return self._whole_text(row.prompt, reply)
        if self._sight:
            row, reply = self._sight.for_template(row), self._sight.shown(row, "completion", reply)
        if isinstance(row.prompt, str) and isinstance(reply, str) and not self._wraps(row):
            text = row.prompt + reply
            end = self._tokenizer.eos_token or ""
            text += "" if reply.rstrip().endswith(end) else end
            return self._tokenize_bare(row, text, [(len(row.prompt), len(text))])
        prompt = as_turns(row.prompt, "user") if row.prompt else []
        return self._tokenize(row, *self._chat.exchange(prompt, as_turns(reply, "assistant"), row))

    def shorten(self, sequences: Sequence[Tokens], limit: int) -> tuple[Tokens, ...]:
        """Cuts the start of the prompt, down to half of the limit, and then the end of each reply.

        Images stay whole, and the rule holds for the room that they leave. If that is too little, it gives nothing.
        """
        if isinstance(sequences[0], _Shown):
            return around_images(sequences, sequences[0].runs, limit, self.shorten)
        if self.reads_whole_text:
            return tuple(_without(s, limit - 1, max(len(s.ids), limit) - 1) for s in sequences)
        longest = max(len(sequence.ids) for sequence in sequences)
        prompt = min([*s.loss_mask, True].index(True) for s in sequences)
        keep = limit if prompt == longest else max(limit // 2, limit - (longest - prompt))
        start = int(sequences[0].ids[0] == self._bos)
        cut = (_without(sequence, start, start + max(0, prompt - keep)) for sequence in sequences)
        return tuple(_without(sequence, limit, longest) for sequence in cut)

    def _wraps(self, row: Row) -> bool:
        return self._wraps_text and not row.verbatim and not self._chat.is_rendered(as_plain_text(row.prompt))

    def _whole_text(self, prompt: Text, reply: Text) -> Tokens:
        gap = "" if isinstance(prompt, str) and isinstance(reply, str) else "\n\n"
        ids = self._tokenizer(as_plain_text(prompt) + gap + as_plain_text(reply), verbose=False)["input_ids"]
        return Tokens(ids, [False] + [True] * (len(ids) - 1))

    def _tokenize_bare(self, row: Row, text: str, spans: list[Span]) -> Tokens:
        if self._sight and row.images:
            raise BadRow("its text goes through no chat template, so its image has no place. Give it a plain prompt.")
        if tools_of(by_lower_case(row.columns), row.padded):
            self.notes.add("its text goes through no chat template, so the model does not see `tools`.")
        return self._tokenize(row, text, spans)

    def _tokenize(self, row: Row, text: str, spans: list[Span]) -> Tokens:
        """The text is tokenized whole, as the model saw text before. A token across a span's start has a loss."""
        images: list[Span] = []
        if self._sight:
            text, spans, images = self._sight.expanded(row, text, spans)
        offsets = bool(spans or images) and self._tokenizer.is_fast
        ids, ends = self._encode(text.split(SEAM) if self._sight else [text], offsets)

        def tokens_before(position: int) -> int:
            if offsets:
                return bisect_right(ends, position)
            return common_length(ids, self._tokenizer.encode(text[:position], add_special_tokens=False))

        mask = [False] * len(ids)
        for start, end in spans:
            first, last = tokens_before(start), tokens_before(end)
            mask[first:last] = [True] * (last - first)
        runs = [self._with_marks(ids, tokens_before(start), tokens_before(end)) for start, end in images]
        if self._bos is not None and ids[:1] != [self._bos]:
            ids, mask, runs = [self._bos, *ids], [False, *mask], [range(r.start + 1, r.stop + 1) for r in runs]
        mask = [False, *mask[1:]][: len(ids)]
        return _Shown(ids, mask, row.images, tuple(runs)) if runs else Tokens(ids, mask)

    def _encode(self, pieces: list[str], offsets: bool) -> tuple[list[int], list[int]]:
        """The ids, and where each ends in the text. Later pieces follow a token, or they might get a space."""
        ids: list[int] = []
        ends: list[int] = []
        start, anchor = 0, ""
        for piece in pieces:
            found = self._tokenizer(
                anchor + piece, add_special_tokens=False, return_offsets_mapping=offsets, verbose=False
            )
            ids += found["input_ids"][bool(anchor) :]
            ends += [start - len(anchor) + end for _, end in found["offset_mapping"][bool(anchor) :]] if offsets else []
            start, anchor = start + len(piece) + len(SEAM), self._tokenizer.eos_token or ""
        return ids, ends

    def _with_marks(self, ids: list[int], start: int, stop: int) -> range:
        """An image's placeholders, with the token that the template writes on each side of them."""
        marks = self._sight.mark_ids - {ids[start], ids[stop - 1]} if self._sight else set()
        return range(start - (start > 0 and ids[start - 1] in marks), stop + (stop < len(ids) and ids[stop] in marks))


def _without(sequence: Tokens, start: int, end: int) -> Tokens:
    return Tokens(sequence.ids[:start] + sequence.ids[end:], sequence.loss_mask[:start] + sequence.loss_mask[end:])
