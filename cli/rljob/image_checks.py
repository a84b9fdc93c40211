"""Refuses a job that cannot take the images in the first rows of its local files. No torch or network."""

from collections.abc import Iterator
from contextlib import chdir, suppress
from itertools import islice
from pathlib import Path

from rljob.local.surroundings import working_directory
from rljob.model_files import find_config_file, read_config
from rljob_api.errors import UserError
from rljob_api.images import UNSEEN, check_images, check_sight, is_blind, sees_images, without_images
from rljob_api.manifest import Manifest
from rljob_api.plan import Plan
from rljob_api.spec import RLJob
from rljob_worker.data.image_cells import image_sources
from rljob_worker.data.sources import Source, sources_of

_ROWS = 200


def inspect_images(manifest: Manifest, job: RLJob, plan: Plan, stand_in: Path | None = None) -> list[str]:
    """Returns warnings. `stand_in` is the config.json of the models that are not here."""
    spec, where, seen_whole = job.spec, None, False
    # Whatever else is wrong with the files is reported by what reads them in earnest.
    with suppress(UserError, OSError, ImportError, KeyError), working_directory(manifest, job) as base, chdir(base):
        held_out, train = sources_of(spec.data, "eval"), sources_of(spec.data, "train")
        sources = [*train, *held_out] if spec.algorithm.trains else held_out or train
        found = [list(_first_rows(source)) if _is_here(source) else None for source in sources]
        where = next((where for rows in found for where, has_image in rows or () if has_image), None)
        seen_whole = all(rows is not None and len(rows) < _ROWS for rows in found)
    if where is None or spec.data.ignore_images:
        return without_images(spec) if seen_whole or spec.data.ignore_images else []
    if has_blind_actor(manifest, job, stand_in):
        return [f"{where}: {UNSEEN}"]
    check_images(spec, plan, where)
    for replica in filter(sees_images, plan.replicas):
        if (file := find_config_file(manifest, replica.model) or stand_in) and (config := read_config(file)):
            check_sight(replica.field, config, where)
    return []


def has_blind_actor(manifest: Manifest, job: RLJob, stand_in: Path | None = None) -> bool:
    """As far as its config.json is here."""
    file = find_config_file(manifest, job.spec.models.actor) or stand_in
    return is_blind(read_config(file) if file else None)


def _is_here(source: Source) -> bool:
    if source.spec.is_url or source.is_for_the_library:
        return False
    with suppress(FileNotFoundError):
        return bool(source.local_files(Path()))
    return False


def _first_rows(source: Source) -> Iterator[tuple[str, bool]]:
    for where, record in islice(source.records(), _ROWS):
        yield where, (has_image := bool(image_sources(record, source.spec.columns)))
        if has_image:
            return
