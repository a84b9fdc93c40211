"""What can be known about a job's local files before anything starts, without torch or the network."""

import glob
import os
from collections.abc import Iterator
from pathlib import Path

from rljob_api.errors import ManifestError
from rljob_api.manifest import Manifest
from rljob_api.plan import make_plan
from rljob_api.spec import RLJob


def inspect_files(manifest: Manifest, job: RLJob) -> list[str]:
    """Problems here that a cluster may not have, since it has its own volumes and ConfigMaps."""
    config_maps = manifest.objects("ConfigMap")
    laid_out = {
        key
        for name in job.spec.files
        for section in ("data", "binaryData")
        for key in config_maps.get(name, {}).get(section) or {}
    }
    missing = [
        f"{field}: `{path}` does not exist{'' if Path(path).is_absolute() else f' in {manifest.folder}'}. {fix}"
        for field, path, fix in _local_paths(job)
        if not _exists(path, manifest.folder, laid_out)
    ]
    return list(dict.fromkeys(missing))


def require_files(manifest: Manifest, job: RLJob) -> None:
    if missing := inspect_files(manifest, job):
        raise ManifestError("\n".join(missing))


def is_model_folder(path: str) -> bool:
    """It can be no hub name and no URL."""
    return "://" not in path and (path.startswith((".", "/", "~")) or path.count("/") > 1)


def _local_paths(job: RLJob) -> Iterator[tuple[str, str, str]]:
    """Each path that cannot be a hub name or a URL, with its field and what to do if it is missing."""
    for replica in make_plan(job.spec).replicas:
        path = replica.model.path or ""
        inherited = replica.role != "reward" and path == job.spec.models.actor.path
        if is_model_folder(path):
            field = "spec.models.actor" if inherited else replica.field
            yield f"{field}.path", path, "Give a model's folder, or a hub name such as distilbert/distilgpt2."
    for part, sources in (("train", job.spec.data.train), ("eval", job.spec.data.eval)):
        for index, source in enumerate(sources):
            if source.is_local:
                fix = "Correct the path, or put the file in a ConfigMap that spec.files names."
                yield f"spec.data.{part}[{index}].path", source.path, fix
    if template := job.spec.data.chat_template_file:
        yield "spec.data.chatTemplate", template, "Give the template's text, or the path of its file."


def _exists(path: str, folder: Path, laid_out: set[str]) -> bool:
    pattern = Path(path).expanduser()
    return (
        os.path.exists(folder / pattern)
        or any(Path(name).match(str(pattern)) for name in laid_out if pattern.parts)
        or any(glob.iglob(str(pattern), root_dir=folder, recursive=True))
    )
