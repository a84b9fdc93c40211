"""Writes what the job itself would have written, had it ended at that step with these settings."""

import shlex
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from rljob.exporting.trained import Trained
from rljob.terminal import printable
from rljob_api.errors import UserError
from rljob_api.plan import make_plan
from rljob_api.protocol import Assignment
from rljob_api.spec import RLJobSpec
from rljob_api.spec.models import ModelSource
from rljob_api.validation import parse_spec
from rljob_worker.checkpoints.actor import SavedActor
from rljob_worker.data.encoding import FORMAT_KEY
from rljob_worker.modeling.loading import load_tokenizer
from rljob_worker.output.card import model_card
from rljob_worker.output.folder import OutputFolder, lines_of
from rljob_worker.output.inputs import Change, edits_among
from rljob_worker.output.origin import Origin
from rljob_worker.output.push import prepare_repository, push_folder
from rljob_worker.output.store import Store
from rljob_worker.replicas.export import Exporter, actor_blueprint
from rljob_worker.replicas.sources import ModelSources
from rljob_worker.runtime.ranks import Ranks
from rljob_worker.runtime.reporting import Reporter
from rljob_worker.training.provenance.models import ModelFiles
from rljob_worker.weights.pieces import Piece


def export_model(trained: Trained, output: Path | None, settings: dict[str, Any], base: str | None = None) -> None:
    """`settings` are fields of spec.export. Those that are None are the job's, but for `push`."""
    origin, given = trained.origin, {name: value for name, value in settings.items() if value is not None}
    spec = parse_spec(origin.spec | {"export": origin.spec.get("export", {}) | {"push": None} | given})
    output = output or Path(f"{origin.job_name}-step-{trained.step}")
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise UserError(f"--output: {output} is not empty. Name a new folder.")
    if output.resolve() == Path.cwd():
        raise UserError("--output: the working directory cannot be replaced. Name a new folder.")
    if not (spec.export.merge_lora or isinstance(trained.weights, SavedActor)):
        raise UserError(f"Step {trained.step} has no checkpoint, and only that has the adapters apart. Give --step.")
    if push := spec.export.push:
        prepare_repository(push, "--push")
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".rljob-export-", dir=output.parent) as scratch:
        (target := Path(scratch, "model")).mkdir()
        _write(trained, spec, base, Path(scratch).absolute(), target)
        target.replace(output)
    print(printable(f"Wrote step {trained.step} of {origin.job_name} to {output}"), flush=True)
    if push:
        try:
            address = push_folder(output, push, "--push", f"{origin.job_name}, step {trained.step}")
        except ConnectionError as error:
            branch = ["--revision", push.branch] if push.branch else []
            later = shlex.join(["hf", "upload", push.repository, str(output), ".", *branch])
            raise UserError(f"{error} Push it later: {later}") from None
        print(printable(f"It is at {address}"))


def _write(trained: Trained, spec: RLJobSpec, base: str | None, scratch: Path, target: Path) -> None:
    saved, origin = trained.weights, trained.origin
    if isinstance(saved, Store):
        actor = spec.models.actor.model_copy(update={"random_weights": False})
        spec = spec.model_copy(update={"models": spec.models.model_copy(update={"actor": actor})})
        folder, _ = _fetch(spec, origin.model_copy(update={"base": saved.location, "revision": None}), scratch)
    else:
        moved = origin.model_copy(update={"base": base, "revision": None}) if base else origin
        folder, origin = _fetch(spec, moved, scratch)
        if saved.has_adapters:
            saved.check_base(_identity(spec, folder), "--base")
    tokenizer = load_tokenizer(folder, spec.models.actor.trust_remote_code)
    tokenizer.chat_template = origin.chat_template or tokenizer.chat_template
    if origin.row_format:
        tokenizer.init_kwargs[FORMAT_KEY] = origin.row_format
    warn = partial(print, "warning:", file=sys.stderr)
    exporter = Exporter(spec, folder, tokenizer, origin.end_tokens, warn, Ranks(), origin.sees_images)
    edits = edits_among(map(Change.model_validate, trained.state.get("lineage", {}).get("changes", ())))
    card = model_card(origin, trained.step, lines_of(trained.store), edits, not spec.export.merge_lora)
    if isinstance(saved, SavedActor) and not spec.export.merge_lora:
        exporter.write_adapters(
            target, [Piece.of(name, saved.read(name)) for name in sorted(saved.names)], origin, card
        )
        return
    blueprint = actor_blueprint(spec, folder, origin.sees_images)

    def weights() -> Iterator[tuple[str, Tensor]]:
        if isinstance(saved, SavedActor):
            return saved.weights(blueprint, spec.models.actor.lora)
        return ((name, blueprint.starting_weight(name).to(like.dtype)) for name, like in blueprint.tensors.items())

    exporter.write(target, lambda *_, **__: ([Piece.of(*each)] for each in weights()), card)


def _fetch(spec: RLJobSpec, origin: Origin, scratch: Path) -> tuple[Path, Origin]:
    """The origin's base, found as a trainer finds it, and the origin with that model's lasting address."""
    source = ModelSource(path=origin.base, revision=origin.revision)
    actor = spec.models.actor.model_copy(update={"path": source.path, "revision": source.revision, "from_job": None})
    spec = spec.model_copy(update={"models": spec.models.model_copy(update={"actor": actor}), "resume_from": None})
    places = {"output": str(scratch / "output"), "scratch": str(scratch), "spec_file": "", "outcome_file": ""}
    assignment = Assignment.model_validate({"role": "trainer", "job_name": "export", "job_uid": "export", **places})
    with closing(OutputFolder(assignment, spec, Ranks())) as output:
        sources = ModelSources(assignment, spec, output, Ranks(), Reporter())
        try:
            folder = sources.fetch(actor, "spec.models.actor", weights=not actor.random_weights)
        except UserError as error:
            raise UserError(f"{error}\nIf the job's starting model is elsewhere now, give it as --base.") from None
        return folder, origin.model_copy(update=dict(zip(("base", "revision"), sources.address(actor), strict=True)))


def _identity(spec: RLJobSpec, folder: Path) -> str:
    store = Store(str(folder))
    files = ModelFiles.find(make_plan(spec).replicas[0], store)
    return files.weights_identity({name: store.describe(name).xxh3_128 for name in files.weights}, spec.seed)
