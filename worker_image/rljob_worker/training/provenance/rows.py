"""The identity of a job's data, found without its tokenizer. No torch here."""

from contextlib import closing

from rljob_api.spec import RLJobSpec
from rljob_worker.data.loading import dataset_fingerprint
from rljob_worker.data.rows import Rows
from rljob_worker.data.sources import Source, sources_of


def sources_by_field(spec: RLJobSpec) -> dict[str, list[Source]]:
    """The sources of each dataset that the job reads: the one that it trains on, and then each that it evaluates."""
    train, held_out = sources_of(spec.data, "train"), sources_of(spec.data, "eval")
    if not spec.algorithm.trains:
        return {source.field: [source] for source in held_out or train}
    return {"spec.data.train": train} | {source.field: [source] for source in held_out}


def fingerprint_of(spec: RLJobSpec, sources: list[Source], counts: dict[str, int], blind: bool) -> str:
    """That of the dataset which these rows would give, if tokenizing left the same `counts` as it once did."""
    with closing(Rows(spec, sources, blind=blind)) as rows:
        return dataset_fingerprint(spec, rows, counts)
