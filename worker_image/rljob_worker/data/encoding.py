"""Turns a row's text into token ids and loss masks. Training and `model` rewards share it, so they cannot differ."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

from rljob_api.spec.data import DataSpec
from rljob_worker.core.records import Row, Text, Tokens
from rljob_worker.data.chat import Chat, Span
from rljob_worker.data.conversations import as_plain_text, as_turns
from rljob_worker.data.notes import Notes
from rljob_worker.data.template import job_template
from rljob_worker.data.tools import tools_of
from rljob_worker.data.values import as_on_a_cluster, by_lower_case, common_length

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


class Encoder:
    def __init__(self, tokenizer: Any) -> None:
        self.notes = Notes()  # of what does not reach the tokens
        settings = tokenizer.init_kwargs.get(FORMAT_KEY, {})
        self._tokenizer = tokenizer
        self._chat = Chat(tokenizer, settings.get("chat_template_args", {}), self.notes)
        self._wraps_text = bool(tokenizer.chat_template) and settings.get("apply_chat_template", True)
        first, self._bos = tokenizer("a")["input_ids"][0], leading_token(tokenizer)
        # BERT and its kin read one text between two marks.
        self.reads_whole_text = first == tokenizer.cls_token_id and tokenizer.sep_token_id is not None

    def prompt(self, row: Row) -> Tokens:
        if isinstance(row.prompt, str) and not self._wraps(row):
            return self._tokenize_bare(row, row.prompt, [])
        return self._tokenize(self._chat.prompt(as_turns(row.prompt, "user"), row), [])

    def completed(self, row: Row, reply: Text) -> Tokens:
        """The prompt and a reply, with a loss on the reply and its end token."""
        if self.reads_whole_text:
            return self._whole_text(row.prompt, reply)
        if isinstance(row.prompt, str) and isinstance(reply, str) and not self._wraps(row):
            text = row.prompt + reply
            end = self._tokenizer.eos_token or ""
            text += "" if reply.rstrip().endswith(end) else end
            return self._tokenize_bare(row, text, [(len(row.prompt), len(text))])
        prompt = as_turns(row.prompt, "user") if row.prompt else []
        return self._tokenize(*self._chat.exchange(prompt, as_turns(reply, "assistant"), row))

    def shorten(self, sequences: Sequence[Tokens], limit: int) -> tuple[Tokens, ...]:
        """Cuts the start of the prompt, down to half of the limit, and then the end of each reply."""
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
        if tools_of(by_lower_case(row.columns), row.padded):
            self.notes.add("its text goes through no chat template, so the model does not see `tools`.")
        return self._tokenize(text, spans)

    def _tokenize(self, text: str, spans: list[Span]) -> Tokens:
        """The text is tokenized whole, as the model saw text before. A token across a span's start has a loss."""
        offsets = bool(spans) and self._tokenizer.is_fast
        encoded = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=offsets, verbose=False)
        ids = encoded["input_ids"]
        ends = [end for _, end in encoded["offset_mapping"]] if offsets else []

        def tokens_before(position: int) -> int:
            if offsets:
                return bisect_right(ends, position)
            return common_length(ids, self._tokenizer.encode(text[:position], add_special_tokens=False))

        mask = [False] * len(ids)
        for start, end in spans:
            first, last = tokens_before(start), tokens_before(end)
            mask[first:last] = [True] * (last - first)
        if self._bos is not None and ids[:1] != [self._bos]:
            return Tokens([self._bos, *ids], [False, *mask])
        return Tokens(ids, [False, *mask[1:]][: len(ids)])


def _without(sequence: Tokens, start: int, end: int) -> Tokens:
    return Tokens(sequence.ids[:start] + sequence.ids[end:], sequence.loss_mask[:start] + sequence.loss_mask[end:])
