"""Copies a parcel into a server's staging folder, from another worker or from the job's storage."""

import asyncio
import re
from collections.abc import AsyncGenerator, Callable, Collection
from contextlib import aclosing, suppress
from pathlib import Path

import aiohttp
import fsspec
from fsspec.implementations.local import LocalFileSystem

from rljob_worker.weights.inventory import CHUNK_BYTES, BrokenWeights, Checksum, Inventory
from rljob_worker.weights.staging import WEIGHTS_ROUTE

# A parcel's file, by name, in pieces.
Source = Callable[[str], AsyncGenerator[bytes, None]]


async def pull(inventory: Inventory, source: Source, folder: Path) -> None:
    """The inventory is the trainer's, whoever sends the files. It is written once all of them match it."""
    for name, expected in inventory.files.items():
        checksum = Checksum()
        with (folder / name).open("wb") as file:
            async with aclosing(source(name)) as chunks:
                async for chunk in chunks:
                    checksum.update(chunk)
                    if checksum.size > expected.size:
                        raise BrokenWeights(f"{name} is longer than the {expected.size} bytes in its inventory.")
                    await asyncio.to_thread(file.write, chunk)
        inventory.check(name, checksum.entry)
    inventory.write(folder)


def worker_source(session: aiohttp.ClientSession, address: str, parcel: str) -> Source:
    async def read(name: str) -> AsyncGenerator[bytes, None]:
        url = f"http://{address}{WEIGHTS_ROUTE}/{parcel}/{name}"
        async with session.get(url, raise_for_status=True, read_bufsize=CHUNK_BYTES) as response:
            async for chunk in response.content.iter_any():
                yield chunk

    return read


class StoredVersions:
    """`weights/` in the job's output folder, for `weightSync: storage`."""

    def __init__(self, output: str) -> None:
        self._storage, root = fsspec.url_to_fs(output, use_listings_cache=False)
        self._root = f"{root}/weights"

    def put(self, parcel: str, folder: Path) -> None:
        # Object stores have no folders, and s3fs would try to make the bucket, which a prefix's credentials may not.
        if isinstance(self._storage, LocalFileSystem):
            self._storage.makedirs(f"{self._root}/{parcel}", exist_ok=True)
        for path in folder.iterdir():
            self._storage.put_file(str(path), f"{self._root}/{parcel}/{path.name}")

    def keep_only(self, parcels: Collection[str], attempt: int) -> None:
        """And a later attempt's: this trainer may be the one that was given up. What stays is tried again."""
        with suppress(OSError):
            for path in self._storage.ls(self._root, detail=False):
                found = re.search(r"/((\d+)-\d+(\.[a-z]+)?)/?$", path)
                if found and found[1] not in parcels and int(found[2]) <= attempt:
                    self._storage.rm(path, recursive=True)

    def source(self, parcel: str, timeout: float) -> Source:
        async def read(name: str) -> AsyncGenerator[bytes, None]:
            opening = asyncio.to_thread(self._storage.open, f"{self._root}/{parcel}/{name}")
            with await asyncio.wait_for(opening, timeout) as file:
                while chunk := await asyncio.wait_for(asyncio.to_thread(file.read, CHUNK_BYTES), timeout):
                    yield chunk

        return read
