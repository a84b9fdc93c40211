"""A model's files as far as this machine has them, found without the network or the hub's library."""

import json
import os
from pathlib import Path
from typing import Any

from rljob_api.manifest import Manifest
from rljob_api.spec.models import ModelSource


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


def find_config(manifest: Manifest, source: ModelSource) -> dict[str, Any] | None:
    folder = find_model_folder(manifest, source)
    return read_config(folder / "config.json") if folder else None


def _cached_snapshot(name: str, revision: str) -> Path:
    home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    cache = Path(os.environ.get("HF_HUB_CACHE") or Path(home, "hub")).expanduser()
    repository = cache / f"models--{name.replace('/', '--')}"
    named = repository / "refs" / revision
    return repository / "snapshots" / (named.read_text().strip() if named.is_file() else revision)
