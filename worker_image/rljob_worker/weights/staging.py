"""The versions that a trainer or a server keeps on its own disk, and the route that others pull them from."""

import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from aiohttp import web

from rljob_worker.weights.inventory import INVENTORY_FILE

WEIGHTS_ROUTE = "/weights"


class Version(NamedTuple):
    """The step alone is not enough: after a restart, servers hold weights from a future that was abandoned."""

    attempt: int
    step: int

    def __str__(self) -> str:
        return f"{self.attempt}-{self.step}"


class Staging:
    """A folder for each version. One without an inventory is still being written, and is never served."""

    def __init__(self, scratch: str) -> None:
        self._root = Path(scratch).absolute() / "weights"
        self.bytes_sent = 0

    def folder(self, version: Version) -> Path:
        return self._root / str(version)

    def begin(self, version: Version, keep: Iterable[Version | None]) -> Path:
        """An empty folder for this version. All others but `keep` are deleted first, which bounds the disk used."""
        self.keep_only(set(keep) - {version})
        self.folder(version).mkdir(parents=True)
        return self.folder(version)

    def keep_only(self, versions: Iterable[Version | None]) -> None:
        names = {str(version) for version in versions}
        for folder in self._root.glob("*"):
            if folder.name not in names:
                shutil.rmtree(folder)

    def route(self) -> web.RouteDef:
        return web.get(WEIGHTS_ROUTE + r"/{version:\d+-\d+}/{name}", self._send)

    async def _send(self, request: web.Request) -> web.FileResponse:
        folder, name = self._root / request.match_info["version"], request.match_info["name"]
        if not (folder / INVENTORY_FILE).exists() or name not in (path.name for path in folder.iterdir()):
            raise web.HTTPNotFound(text="This worker does not hold that version or that file.")
        self.bytes_sent += (folder / name).stat().st_size
        return web.FileResponse(folder / name)
