"""The lines of `rljob data`."""

import logging
from collections.abc import Iterator
from contextlib import closing
from itertools import groupby
from typing import Any

from rljob.checks.subject import Subject
from rljob_api.errors import UserError
from rljob_api.images import check_images
from rljob_api.plan import make_plan
from rljob_worker.core.records import Tokens
from rljob_worker.data.rows import Rows, check_answers
from rljob_worker.data.shapes import as_understood
from rljob_worker.data.template import job_template

log = logging.getLogger(__name__)


def understood_rows(subject: Subject) -> Iterator[dict[str, Any]]:
    sources = subject.data_sources()
    with closing(Rows(subject.spec, sources, blind=subject.blind)) as rows:
        for row in rows.with_whole_images():
            yield as_understood(row) | ({"source": row.source} if len(sources) > 1 else {})
        for warning in rows.notes.warnings():
            log.warning(warning)
        try:
            job_template(subject.spec.data)
            check_answers(rows)
            if rows.first_with_image:
                check_images(subject.spec, make_plan(subject.spec), rows.first_with_image)
        except UserError as error:
            log.warning("the job will not start: %s", error)


def tokenized_rows(subject: Subject) -> Iterator[dict[str, Any]]:
    """The rows that are left after data.overlong, each sequence as stretches with and without a loss."""
    role, (data, tokenizer) = subject.data_sources()[0].role, subject.tokenized()

    def stretches(tokens: Tokens) -> Iterator[dict[str, Any]]:
        for loss, run in groupby(zip(tokens.loss_mask, tokens.ids, strict=True), key=lambda pair: pair[0]):
            ids = [token for _, token in run]
            yield {"text": tokenizer.decode(ids), "tokens": len(ids), "loss": loss}

    for dataset in [data.train] if role == "train" and data.train else data.eval.values():
        for example in dataset:
            yield {"from": example.row.where, "sequences": [list(stretches(tokens)) for tokens in example.sequences]}
