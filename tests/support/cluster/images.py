"""Builds images from the project's Dockerfiles. The builder's layer cache keeps rebuilds short."""

import ast
import os
import shutil
import sys
import tempfile
from pathlib import Path

from tests.support.cluster.client import run
from tests.support.cluster.programs import unavailable

ROOT = Path(__file__).parents[3]
BUILD_SECONDS = 3600
_STAND_IN_BASE = "localhost/rljob-test-base:bookworm"


class Builder:
    """What buildah and docker have in common."""

    command: str

    def build(self, name: str, dockerfile: Path, context: Path = ROOT, target: str = "", **arguments: str) -> str:
        """Build an image and return its name, whose tag changes with its content."""
        base = self._base()
        arguments = ({"BASE": base} if base else {}) | arguments
        options = [f"--build-arg={key}={value}" for key, value in arguments.items()]
        options += [f"--target={target}"] if target else []
        with tempfile.TemporaryDirectory() as scratch:
            id_file = Path(scratch, "id")
            options += [*self._options(Path(scratch)), f"--iidfile={id_file}", f"--file={dockerfile}"]
            run(self.command, "build", *options, context, timeout=BUILD_SECONDS)
            image_id = id_file.read_text().removeprefix("sha256:").strip()
        image = f"{name}:{image_id[:12]}"
        run(self.command, "tag", image_id, image)
        return image

    def push(self, image: str) -> None:
        run(self.command, "push", image, timeout=BUILD_SECONDS)

    def _base(self) -> str | None:
        return os.environ.get("RLJOB_E2E_BASE_IMAGE")

    def _options(self, scratch: Path) -> list[str]:
        return []


class Docker(Builder):
    command = "docker"


class Buildah(Builder):
    """Needs neither an engine nor an image registry."""

    command = "buildah"

    def _base(self) -> str:
        return super()._base() or _stand_in_base()

    def _options(self, scratch: Path) -> list[str]:
        mounts = [f"--volume={source}:{target}:ro" for source, target in _pip_setup(scratch).items()]
        return ["--layers", "--isolation=chroot", *mounts]


def builder(command: str) -> Builder:
    if not shutil.which(command):
        unavailable(f"building the images needs {command}")
    return {"buildah": Buildah, "docker": Docker}[command]()


def _stand_in_base() -> str:
    """Debian with Python 3.11, made from packages, in place of python:3.11-slim-bookworm."""
    if run("buildah", "inspect", "--type=image", _STAND_IN_BASE, check=False).returncode == 0:
        return _STAND_IN_BASE
    if not shutil.which("mmdebstrap"):
        unavailable("a base image needs mmdebstrap, or its name in RLJOB_E2E_BASE_IMAGE")
    with tempfile.TemporaryDirectory() as folder:
        run(
            "mmdebstrap",
            "--variant=apt",
            "--include=python3,python3-venv,ca-certificates",
            "bookworm",
            f"{folder}/root.tar",
            timeout=BUILD_SECONDS,
        )
        Path(folder, "Dockerfile").write_text(
            "FROM scratch\nADD root.tar /\nENV PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin\n"
        )
        run("buildah", "build", "--isolation=chroot", f"--tag={_STAND_IN_BASE}", folder)
    return _STAND_IN_BASE


def _pip_setup(scratch: Path) -> dict[Path, str]:
    """Mounts that give a build this machine's package index, certificates and wheel folders."""
    settings = {}
    for line in run(sys.executable, "-m", "pip", "config", "list").stdout.splitlines():
        key, _, value = line.partition("=")
        settings[key.rpartition(".")[2]] = ast.literal_eval(value)
    wanted = ("index-url", "trusted-host", "find-links", "cert", "default-timeout")
    settings = {key: settings[key] for key in wanted if key in settings}
    config = scratch / "pip.conf"
    config.write_text("[global]\n" + "".join(f"{k} = {v}\n" for k, v in settings.items()))
    paths = [word for value in settings.values() for word in value.split() if word.startswith("/")]
    return {config: "/etc/pip.conf"} | {Path(path): path for path in paths if Path(path).exists()}
