"""The first rank alone reads the data. So a hub or a store is asked once, and all ranks have the same rows."""

import os
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from rljob_api.spec import RLJobSpec
from rljob_worker.data.dataset import FILES, Dataset, cache_root, cached_folder
from rljob_worker.data.encoding import FORMAT_KEY
from rljob_worker.data.loading import Data, load_data
from rljob_worker.runtime.downloads import downloading
from rljob_worker.runtime.ranks import Ranks
from rljob_worker.runtime.reporting import Reporter

_CHUNK_BYTES = 16 << 20


def load_shared_data(spec: RLJobSpec, tokenizer: Any, context: int | None, ranks: Ranks, reporter: Reporter) -> Data:
    """A collective. Like `load_data`, it records the job's row format in the tokenizer."""
    data = Data(Dataset(), {}, {})
    with downloading("reading the data", ranks, reporter):
        if ranks.is_first:
            data = load_data(spec, tokenizer, context, reporter.progress, reporter.warn)
    row_format = tokenizer.chat_template, tokenizer.init_kwargs.get(FORMAT_KEY)
    (tokenizer.chat_template, tokenizer.init_kwargs[FORMAT_KEY]), names, counts = ranks.broadcast(
        (row_format, list(data.eval), data.counts)
    )
    train = _shared(data.train, ranks, reporter)
    return Data(train, {name: _shared(data.eval.get(name, Dataset()), ranks, reporter) for name in names}, counts)


def _shared(dataset: Dataset, ranks: Ranks, reporter: Reporter) -> Dataset:
    key, fingerprint = ranks.broadcast((dataset.folder and dataset.folder.name, dataset.fingerprint))
    if not key:
        return dataset
    folder = cache_root() / key
    lacks_it = ranks.local_rank == 0 and not folder.is_dir()
    if ranks.any(lacks_it):
        # Received first and locked after, because pods may share the cache and every rank must join the broadcasts.
        with tempfile.TemporaryDirectory(prefix="receiving-", dir=folder.parent) as received:
            for name in FILES:
                _send(folder / name, Path(received, name) if lacks_it else None, ranks, reporter)
            if lacks_it:
                cached_folder(key, partial(_move_files, Path(received)), reporter.progress)
        ranks.barrier()
    return Dataset(folder, fingerprint)


def _send(source: Path, target: Path | None, ranks: Ranks, reporter: Reporter) -> None:
    with open(source if ranks.is_first else os.devnull, "rb") as ours, open(target or os.devnull, "wb") as theirs:
        while chunk := ranks.broadcast(ours.read(_CHUNK_BYTES)):
            theirs.write(chunk)
            reporter.progress("sending the data to the other pods")


def _move_files(source: Path, target: Path) -> None:
    for name in FILES:
        (source / name).rename(target / name)
