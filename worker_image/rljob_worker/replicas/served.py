"""The actor as a fleet takes it: each rank's own pieces, under the names that the job's generator knows."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from rljob_api.spec import RLJobSpec
from rljob_worker.engines.base import Engine
from rljob_worker.replicas.stored_form import form_for_servers
from rljob_worker.weights.collector import Pieces
from rljob_worker.weights.pieces import Piece


@dataclass(frozen=True)
class ServedActor:
    weights: Pieces
    adapters: Pieces | None = None  # if there are any here, `weights` is without them and never changes


def served_actor(
    spec: RLJobSpec, backend: str, folder: Path, engine: Engine, is_first: bool, sees_images: bool = False
) -> ServedActor:
    if backend == "hf":
        return ServedActor(lambda: engine.pieces({}, merged=False), engine.adapter_pieces if engine.adapted else None)
    form, untrained = form_for_servers(spec, folder, sees_images)
    # A server adds an adapter to one tensor of the files, so it cannot to one that they hold in another shape.
    apart = bool(engine.adapted) and not any(name in form.names.converted for name in engine.adapted)
    cuts, others = form.cuts(), [Piece.of(*each) for each in untrained] if is_first else []

    def weights() -> Iterator[list[Piece]]:
        yield from form.convert_pieces(engine.pieces(cuts, merged=not apart))
        yield others

    def adapters() -> Iterator[list[Piece]]:
        for pieces in engine.adapter_pieces():
            sides = ((piece, piece.name.rpartition(".")) for piece in pieces)
            yield [each._replace(name=f"{key}.{side}") for each, (name, _, side) in sides for key in form.keys_of(name)]

    return ServedActor(weights, adapters if apart else None)
