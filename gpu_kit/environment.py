"""Makes this checkout and the kit's wheels importable, without installing anything."""

import os
import zipfile
from importlib.metadata import distributions
from pathlib import Path

from packaging.utils import canonicalize_name, parse_wheel_filename

from gpu_kit import KIT, ROOT

_SOURCES = ("", "crds", "operator", "worker_image", "cli")


def offline_environment(scratch: Path) -> dict[str, str]:
    """A wheel is unpacked only where the machine lacks its package."""
    present = {canonicalize_name(each.metadata["Name"]) for each in distributions()}
    for wheel in KIT.glob("*.whl"):
        if parse_wheel_filename(wheel.name)[0] not in present:
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(scratch)
    path = os.pathsep.join(map(str, [*(ROOT / source for source in _SOURCES), scratch]))
    return os.environ | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
