"""Streams a dataset that the `datasets` library loads: from the hub, from a clone of it, or from `save_to_disk`."""

import os
from collections.abc import Sequence
from typing import Any

import datasets

from rljob_api.errors import suggest
from rljob_api.spec.data import DataSource
from rljob_worker.data.files import Records
from rljob_worker.data.parquet_file import check_size
from rljob_worker.data.problems import DataError
from rljob_worker.data.values import ArrowRecord, plain
from rljob_worker.runtime.hub import outage_behind, outage_now
from rljob_worker.runtime.outages import wait_out

_ROWS_AT_ONCE = 10_000
_REFUSALS = (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError)


def read_with_datasets(path: str, saved: bool, spec: DataSource, field: str, splits: Sequence[str]) -> Records:
    """`splits` are those to take if the source names none."""
    found = wait_out(lambda: _load(path, saved, spec, field))
    if isinstance(found, dict):
        wanted = (spec.split,) if spec.split else (*splits, *(found if len(found) == 1 else ()))
        split = next((name for name in wanted if name in found), None)
        if split is None:
            raise DataError(f"{field}.split: {path} has no `{wanted[0]}`. {suggest(wanted[0], found)}")
        found = found[split]
    _keep_encoded(found.info.features)
    for start in range(0, len(found), _ROWS_AT_ONCE):
        some = found.select(range(start, min(start + _ROWS_AT_ONCE, len(found), spec.limit or len(found))))
        check_size(some.with_format("arrow")[:], path, start)
        for number, record in enumerate(some, start + 1):
            yield f"{path}, row {number}", ArrowRecord(plain(record))


def _keep_encoded(feature: Any) -> None:
    """So that an image comes as its file's bytes or its path."""
    if isinstance(feature, datasets.Image):
        feature.decode = False
    elif isinstance(feature, dict | list):
        for inner in feature.values() if isinstance(feature, dict) else feature:
            _keep_encoded(inner)
    elif hasattr(feature, "feature"):
        _keep_encoded(feature.feature)


def _load(path: str, saved: bool, spec: DataSource, field: str) -> Any:
    on_hub = not os.path.isdir(path)
    online = on_hub and not datasets.config.HF_HUB_OFFLINE
    # In an outage the library takes the newest revision in its cache, whichever was asked for.
    outage = outage_now(path, "dataset") if online and spec.revision else None
    try:
        if saved:
            return datasets.load_from_disk(path)
        if not outage:
            return datasets.load_dataset(path, spec.subset, split=spec.split, revision=spec.revision)
    except Exception as error:
        # It reports most outages as a missing file.
        outage = (outage_behind(error) or outage_now(path, "dataset")) if online else None
        if not outage:
            if not isinstance(error, _REFUSALS):
                raise
            kind = "hub dataset (there is no such file or folder)" if on_hub else "folder"
            raise DataError(f"{field}: cannot load {path} as a {kind}: {error}") from None
    raise ConnectionError(f"{field}.path: there is no file or folder {path}, and the hub is out of reach ({outage}).")
