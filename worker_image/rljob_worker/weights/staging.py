"""The versions that a trainer or a server keeps on its own disk, and the route that others pull them from."""

import shutil
from collections.abc import Collection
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
    """A folder for each parcel, by its name. One without an inventory is still being written, and is never served."""

    def __init__(self, scratch: str) -> None:
        self._root = Path(scratch).absolute() / "weights"
        self.bytes_sent = 0

    def folder(self, name: str) -> Path:
        return self._root / name

    def begin(self, name: str, keep: Collection[str]) -> Path:
        """An empty folder. All others but `keep` are deleted first, which bounds the disk used."""
        self.keep_only(set(keep) - {name})
        self.folder(name).mkdir(parents=True)
        return self.folder(name)

    def keep_only(self, names: Collection[str]) -> None:
        for folder in self._root.glob("*"):
            if folder.name not in names:
                shutil.rmtree(folder)

    def route(self) -> web.RouteDef:
        return web.get(WEIGHTS_ROUTE + r"/{parcel:\d+-\d+(?:\.[a-z]+)?}/{name}", self._send)

    async def _send(self, request: web.Request) -> web.FileResponse:
        folder, name = self._root / request.match_info["parcel"], request.match_info["name"]
        if not (folder / INVENTORY_FILE).exists() or name not in (path.name for path in folder.iterdir()):
            raise web.HTTPNotFound(text="This worker does not hold that version or that file.")
        self.bytes_sent += (folder / name).stat().st_size
        return web.FileResponse(folder / name)
