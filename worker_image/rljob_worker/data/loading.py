"""A job's data: read, checked, tokenized and cut to length."""

import hashlib
import json
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rljob_api.images import check_images, check_sight, is_blind, without_images
from rljob_api.plan import make_plan
from rljob_api.spec import RLJobSpec
from rljob_worker.core.records import Example, Row, Tokens
from rljob_worker.data.conversations import as_plain_text, as_turns
from rljob_worker.data.dataset import Dataset, cached_folder, write_dataset
from rljob_worker.data.encoding import FORMAT_KEY, Encoder, record_format
from rljob_worker.data.problems import BadRow, DataError
from rljob_worker.data.rows import IMAGE_ROWS_AT_ONCE, ReportActivity, Rows, check_answers, no_progress
from rljob_worker.data.schedule import left_out_of_epoch
from rljob_worker.data.shapes import replies_of
from rljob_worker.data.sources import Source, sources_of
from rljob_worker.data.template import job_template

if TYPE_CHECKING:
    from rljob_worker.data.sight import Sight

log = logging.getLogger(__name__)

_LONG_TEXT = 1 << 19


@dataclass(frozen=True)
class Data:
    train: Dataset
    eval: dict[str, Dataset]
    counts: dict[str, int]

    @property
    def has_images(self) -> bool:
        return any(dataset.has_images for dataset in (self.train, *self.eval.values()))

    @property
    def first_rows(self) -> list[Row]:
        """Of each source."""
        return [each.row(rows[0]) for each in (self.train, *self.eval.values()) for rows in each.source_rows().values()]


def load_data(
    spec: RLJobSpec,
    tokenizer: Any,
    context_length: int | None,
    progress: ReportActivity = no_progress,
    warn: Callable[[str], None] = log.warning,
) -> Data:
    """Also records the job's row format in the tokenizer, for a later job that uses the result as a reward."""
    train_sources, eval_sources = sources_of(spec.data, "train"), sources_of(spec.data, "eval")
    if not spec.algorithm.trains:
        train_sources, eval_sources = [], eval_sources or train_sources
    limit = _token_limit(spec, context_length)
    config_file = Path(tokenizer.name_or_path, "config.json")
    blind = config_file.is_file() and is_blind(json.loads(config_file.read_bytes()))
    with ExitStack() as stack:

        def read(sources: Sequence[Source]) -> Rows:
            rows = stack.enter_context(closing(Rows(spec, sources, progress, blind)))
            check_answers(rows)
            return rows

        train_rows = read(train_sources)
        eval_rows = [read([source]) for source in eval_sources]
        with_image = next(filter(None, (rows.first_with_image for rows in (train_rows, *eval_rows))), None)
        sight = _sight(spec, tokenizer, with_image) if with_image else None
        record_format(tokenizer, spec.data, all_verbatim=0 < train_rows.counts["verbatim"] == train_rows.counts["rows"])
        tokenizing = _Tokenizing(spec, tokenizer, sight, limit, progress)
        train = tokenizing.dataset(train_rows, "spec.data.train") if train_sources else Dataset()
        held_out = {s.name: tokenizing.dataset(rows, s.field) for s, rows in zip(eval_sources, eval_rows, strict=True)}

    counts = Counter(train.counts)
    if train_sources:
        counts["last_batch_dropped"] = left_out_of_epoch(len(train), spec)
    for dataset in held_out.values():
        counts.update({f"eval_{name}": count for name, count in dataset.counts.items()})
    noted = [rows.notes.warnings() for rows in (train_rows, *eval_rows)]
    for warning in dict.fromkeys(chain(*noted, tokenizing.warnings, [] if sight else without_images(spec))):
        warn(warning)
    return Data(train, held_out, dict(counts))


def _sight(spec: RLJobSpec, tokenizer: Any, where: str) -> "Sight":
    """Also gives the tokenizer its processor's chat template, which is the one that knows images. Imports torch."""
    from rljob_worker.data.sight import Sight
    from rljob_worker.modeling.loading import load_config

    trusted = spec.models.actor.trust_remote_code
    check_images(spec, make_plan(spec), where)
    check_sight("spec.models.actor", load_config(Path(tokenizer.name_or_path), trusted).to_dict(), where)
    sight = Sight(tokenizer, trusted)
    tokenizer.chat_template = sight.chat_template or tokenizer.chat_template
    if not tokenizer.chat_template and not spec.data.chat_template:
        raise DataError(f"spec.data.chatTemplate: {where} has an image, and the model has no template. Set one.")
    return sight


def _token_limit(spec: RLJobSpec, context_length: int | None) -> int | None:
    if context_length is None:
        return spec.data.max_tokens
    room = context_length - (spec.sampling.max_new_tokens if spec.algorithm.generates else 0)
    if room < 2:
        raise DataError(
            f"spec.sampling.maxNewTokens: {spec.sampling.max_new_tokens} leaves no room for a prompt in the model's "
            f"context of {context_length} tokens. Lower it."
        )
    return min(room, spec.data.max_tokens or room)


class _Tokenizing:
    def __init__(
        self, spec: RLJobSpec, tokenizer: Any, sight: "Sight | None", limit: int | None, progress: ReportActivity
    ) -> None:
        self._sight, self._limit, self._progress = sight, limit, progress
        self._kind, self._overlong = spec.algorithm.row_kind, spec.data.overlong
        self._spec, self._tokenizer = spec, tokenizer
        self.warnings: list[str] = []
        self._settings = [self._kind, limit, self._overlong, spec.data.bad_rows, bool(spec.agent)]
        self._versions = [
            _describe(tokenizer),
            sight and sight.description,
            *(path.read_text() for path in sorted(Path(__file__).parent.glob("*.py"))),
        ]
        room = (
            " that sampling.maxNewTokens leaves" if spec.algorithm.generates and limit != spec.data.max_tokens else ""
        )
        self._limit_in_words = f"the limit of {limit} tokens{room}"

    def dataset(self, rows: Rows, field: str) -> Dataset:
        def fill(folder: Path) -> None:
            counts = dict.fromkeys(("rows", "bad", "dropped", "truncated"), 0)
            encoder = Encoder(self._tokenizer, self._sight)
            write_dataset(folder, self._examples(rows, encoder, counts), counts, encoder.notes)
            if not counts["rows"] and not counts["dropped"]:  # before it is cached, since the cache keeps no causes
                raise DataError(f"{field}: no row is left: all are bad. The first is {rows.first_bad}")

        key = _digest(rows.checksum, rows.counts, self._settings, self._versions)
        folder = cached_folder(key, fill, self._progress)
        dataset = Dataset(folder, dataset_fingerprint(self._spec, rows, Dataset(folder).counts))
        if not dataset:
            fix = ": images are never cut" if rows.first_with_image else ", or set data.overlong: truncate"
            raise DataError(
                f"{field}: no row is left: {dataset.counts['dropped']} are longer than {self._limit_in_words}, and "
                f"{dataset.counts['bad']} are bad. Raise the limit{fix}."
            )
        for name in ("dropped", "truncated"):
            if dataset.counts[name]:
                self.warnings.append(f"{field}: {name} {dataset.counts[name]} rows over {self._limit_in_words}.")
        if dataset.counts["bad"]:
            self.warnings.append(f"{field}: dropped {dataset.counts['bad']} bad rows. `rljob data` shows the first.")
        self.warnings += dataset.warnings
        return dataset

    def _examples(self, rows: Rows, encoder: Encoder, counts: dict[str, int]) -> Iterator[Example]:
        for row in rows:
            if row.id % (IMAGE_ROWS_AT_ONCE if self._sight else 1000) == 0:
                self._progress(f"tokenizing {row.where}")
            if self._overlong == "drop" and self._is_far_too_long(row):
                counts["dropped"] += 1
                continue
            encoder.notes.at(row.where)
            try:
                sequences = self._encode(row, encoder)
            except BadRow as problem:
                rows.reject(row.where, problem)
                continue
            length = max(len(sequence.ids) for sequence in sequences)
            if self._limit is not None and length > self._limit:
                if self._overlong == "fail":
                    raise DataError(
                        f"{row.where}: has {length} tokens, over {self._limit_in_words}. "
                        "Shorten it, or set data.overlong to drop or truncate."
                    )
                sequences = () if self._overlong == "drop" else encoder.shorten(sequences, self._limit)
                counts["truncated" if sequences else "dropped"] += 1
                if not sequences:
                    continue
                if len(kept := sequences[0].images) < len(row.images):
                    row = replace(row, images=kept, image_places=row.image_places[: len(kept)])
            counts["rows"] += 1
            if row.images:
                counts["images"] = counts.get("images", 0) + len(row.images)
            yield Example(row, sequences)
        counts["bad"] = rows.counts["bad"]

    def _is_far_too_long(self, row: Row) -> bool:
        """Told from the start of its text, because a tokenizer takes about a hundred times a text's size in memory."""
        texts = map(as_plain_text, (row.prompt, *(reply or "" for reply in replies_of(row, self._kind))))
        starts = (text[:_LONG_TEXT] for text in texts if len(text) > _LONG_TEXT)
        sizes = (len(self._tokenizer(start, verbose=False)["input_ids"]) for start in starts)
        return self._limit is not None and any(size > 2 * self._limit for size in sizes)

    def _encode(self, row: Row, encoder: Encoder) -> tuple[Tokens, ...]:
        if self._kind == "prompt":
            if self._spec.agent:  # only measured here: an episode writes its own opening
                row = replace(row, prompt=as_turns(row.prompt, "user"))
            if not (prompt := encoder.prompt(row)).ids:
                raise BadRow("its prompt has no tokens. Fill it in, or remove the row.")
            return (prompt,)
        sequences = tuple(encoder.completed(row, reply or "") for reply in replies_of(row, self._kind))
        if not all(any(sequence.loss_mask) for sequence in sequences):
            raise BadRow("has no token to learn from. Fill it in, or remove the row.")
        return sequences


def _describe(tokenizer: Any) -> str:
    """All that decides how it tokenizes."""
    rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
    return _digest(rules, tokenizer.special_tokens_map, tokenizer.chat_template, tokenizer.init_kwargs[FORMAT_KEY])


def dataset_fingerprint(spec: RLJobSpec, rows: Rows, counts: dict[str, int]) -> str:
    """Rows are numbered after some are dropped, so the same rows with other `counts` are other data."""
    # A template in a file can change while the manifest stays the same.
    return _digest(rows.fingerprint, counts, *([job_template(spec.data)] if spec.data.chat_template_file else []))


def _digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()
