"""A model's files as far as this machine has them, found without the network or the hub's library."""

import json
import os
from pathlib import Path
from typing import Any

from rljob_api.manifest import Manifest
from rljob_api.spec.models import ModelSource
from rljob_api.vocabulary import Vocabulary


def find_model_folder(manifest: Manifest, source: ModelSource) -> Path | None:
    """The model's own folder, or its snapshot in the Hugging Face cache."""
    if source.path is None:
        return None
    try:
        folder = manifest.folder / Path(source.path).expanduser()
        folder = folder if folder.is_dir() else _cached_snapshot(source.path, source.revision or "main")
        return folder if folder.is_dir() else None
    except (OSError, ValueError, RuntimeError):
        return None  # no path that this system could have


def read_config(file: Path) -> dict[str, Any] | None:
    try:
        config = json.loads(file.read_bytes())
    except (OSError, ValueError):
        return None  # loading will explain a broken folder
    return config if isinstance(config, dict) else None


def find_config_file(manifest: Manifest, source: ModelSource) -> Path | None:
    """A job in the same file will produce a model like the one that it starts from."""
    jobs = {job.name: job for job in manifest.jobs}
    while source.from_job and (earlier := jobs.pop(source.from_job, None)):
        source = earlier.spec.models.actor
    folder = find_model_folder(manifest, source)
    return folder / "config.json" if folder and os.path.isfile(folder / "config.json") else None


def find_config(manifest: Manifest, source: ModelSource) -> dict[str, Any] | None:
    file = find_config_file(manifest, source)
    return read_config(file) if file else None


def read_vocabulary(folder: Path) -> Vocabulary | None:
    """None without a tokenizer.json. The trainer checks a tokenizer of any kind."""
    tokenizer, settings = (read_config(folder / name) or {} for name in ("tokenizer.json", "tokenizer_config.json"))
    try:
        ordinary = tokenizer["model"]["vocab"]  # by token, or for Unigram a list
        added = {token["content"]: token["id"] for token in tokenizer.get("added_tokens") or ()}
        ids = ordinary.values() if isinstance(ordinary, dict) else range(len(ordinary))
        return Vocabulary.of(ids, added.values(), [added.get(str(settings.get("eos_token")))])
    except (KeyError, TypeError):
        return None


def _cached_snapshot(name: str, revision: str) -> Path:
    home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    cache = Path(os.environ.get("HF_HUB_CACHE") or Path(home, "hub")).expanduser()
    repository = cache / f"models--{name.replace('/', '--')}"
    named = repository / "refs" / revision
    return repository / "snapshots" / (named.read_text().strip() if named.is_file() else revision)
