"""Installs the manifest's extra Python packages into a folder of the worker's own."""

import json
import os
import re
import site
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rljob_api.errors import UserError

_NETWORK_TROUBLE = re.compile(r"Retrying \(|ConnectionError|ReadTimeout|HTTP error 5")


def install_packages(requirements: Sequence[str], folder: Path) -> None:
    """This process and its children find them first. The Python installation itself is left as it is."""
    # With --target alone, pip would also fetch the dependencies that are installed already, such as torch.
    missing = json.loads(_pip("--dry-run", "--report=-", "--", *requirements))["install"]
    if not missing:
        return
    _pip("--no-deps", f"--target={folder}", "--", *map(_exactly, missing))
    sys.path.insert(0, str(folder))
    site.addsitedir(str(folder))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


def _exactly(package: dict[str, Any]) -> str:
    name, source = package["metadata"]["name"], package["download_info"]
    if vcs := source.get("vcs_info"):
        folder = f"#subdirectory={source['subdirectory']}" if "subdirectory" in source else ""
        return f"{name} @ {vcs['vcs']}+{source['url']}@{vcs['commit_id']}{folder}"
    return f"{name} @ {source['url']}" if package["is_direct"] else f"{name}=={package['metadata']['version']}"


def _pip(*arguments: str) -> str:
    command = [sys.executable, "-P", "-m", "pip", "install", "--quiet", "--no-input", "--disable-pip-version-check"]
    result = subprocess.run([*command, *arguments], stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if result.returncode == 0:
        return result.stdout
    said = " ".join(result.stderr.strip().splitlines()[-3:])
    if _NETWORK_TROUBLE.search(result.stderr):
        raise ConnectionError(f"spec.packages: pip could not reach its index: {said}")
    raise UserError(
        f"spec.packages: pip could not install them: {said} Correct the list, or build them into the image.",
        "PackageInstallFailed",
    )
