"""Hands a downloaded model from pod to pod, so that a job asks the hub for it once."""

from pathlib import Path

import torch

from rljob_worker.runtime.ranks import Ranks
from rljob_worker.runtime.reporting import Reporter

_PIECE_BYTES = 64 << 20


def pass_on(folder: Path | None, spare: Path, ranks: Ranks, reporter: Reporter) -> Path:
    """A collective. Rank 0 names its folder. A pod that does not see the same files there gets them in `spare`."""
    path, sizes = ranks.broadcast((str(folder), _sizes(folder)) if folder else ("", {}))
    folder = Path(path)
    lacks = ranks.local_rank == 0 and not sizes.items() <= _sizes(folder).items()
    # Each receives a piece and sends it to the next, so many pods take little longer than two.
    chain = [0, *(rank for rank, lacking in enumerate(ranks.all_gather(lacks)) if lacking)]
    own = spare / folder.name if lacks else folder
    if len(chain) > 1 and ranks.rank in chain:
        place = chain.index(ranks.rank)
        own.mkdir(parents=True, exist_ok=True)
        for name, size in sizes.items():
            _relay(own / name, size, chain[:place][-1:], chain[place + 1 :][:1], ranks, reporter)
    return own


def _relay(path: Path, size: int, before: list[int], after: list[int], ranks: Ranks, reporter: Reporter) -> None:
    with path.open("w+b" if before else "rb") as file:
        for start in range(0, size, _PIECE_BYTES):
            pieces = [torch.empty(min(_PIECE_BYTES, size - start), dtype=torch.uint8)]
            ranks.swap({}, dict.fromkeys(before, pieces))
            (file.write if before else file.readinto)(pieces[0].numpy().data)  # type: ignore[attr-defined]
            ranks.swap(dict.fromkeys(after, pieces), {})
            reporter.progress()


def _sizes(folder: Path) -> dict[str, int]:
    return {file.name: file.stat().st_size for file in sorted(folder.glob("*")) if file.is_file()}
