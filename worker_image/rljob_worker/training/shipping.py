"""The models that a job leaves: model/ and those under exports/, each with its card, and the push to the hub."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rljob_api.spec.models import ModelSource
from rljob_worker.engines.base import Engine
from rljob_worker.output.card import model_card
from rljob_worker.output.folder import OutputFolder
from rljob_worker.output.origin import Origin
from rljob_worker.output.push import prepare_repository, push_folder
from rljob_worker.output.record import MODEL, Result
from rljob_worker.replicas.adapter_files import trained_pieces
from rljob_worker.replicas.export import Exporter, actor_blueprint
from rljob_worker.replicas.sources import ModelSources
from rljob_worker.runtime.downloads import downloading
from rljob_worker.runtime.outages import wait_out
from rljob_worker.training.context import Context
from rljob_worker.training.provenance.lineage import Lineage

log = logging.getLogger(__name__)

_PUSH = "spec.export.push"


def check_push(context: Context) -> None:
    if (push := context.spec.export.push) and context.ranks.is_first and not context.spec.rehearsal:
        context.reporter.progress(f"checking access to {push.repository}")
        wait_out(lambda: prepare_repository(push, _PUSH))


@dataclass(frozen=True)
class Shipping:
    """Every method is a collective."""

    context: Context
    output: OutputFolder
    sources: ModelSources
    actor: Engine
    exporter: Exporter
    origin: Origin
    lineage: Lineage

    def export(self, name: str, step: int) -> None:
        """Writes the actor, whose weights are of this step, to a folder of the output."""
        merges, edits = self.context.spec.export.merge_lora, self.lineage.edits

        def write(target: Path | None) -> None:
            card = model_card(self.origin, step, self.output.metrics(), edits, not merges) if target else ""
            if merges:
                self.exporter.write(target, self.actor.pieces, card)
            else:
                self.exporter.write_adapters(target, trained_pieces(self.actor), self.origin, card)

        self.output.export(name, write)

    def export_result(self, result: Result) -> None:
        """The model that an extended job had finished with stays, since other jobs may have begun with it."""
        if (earlier := self.output.record.result) and earlier.step != result.step:
            self.output.copy_model(MODEL, earlier.kept_as)
        self.export(MODEL, result.model_step)

    def record(self, result: Result, state: dict[str, Any]) -> None:
        """From now on the job can be extended from this result."""
        if self.context.ranks.is_first and not self.context.spec.rehearsal:
            self.output.sync()
            self.output.store.write(result.state_file, json.dumps(state).encode())
            self.output.update_record(result=result)

    def load(self, result: Result) -> None:
        """Gives the actor that result's weights."""
        location = self.context.ranks.broadcast(result.folder_in(self.output.store).location)
        folder = self.sources.fetch(ModelSource(path=location), "the result to go on from", weights=True)
        blueprint = actor_blueprint(self.context.spec, folder, self.origin.sees_images, is_trained_model=True)
        self.actor.load_weights((name, blueprint.starting_weight(name)) for name in blueprint.tensors)

    def push(self, step: int) -> str:
        """Gives a sentence that says where the model went, if it was to go anywhere."""
        ranks, reporter, push = self.context.ranks, self.context.reporter, self.context.spec.export.push
        if not push or self.context.spec.rehearsal:
            return ""
        address, message = "", f"{self.origin.job_name}, step {step}"
        with downloading(f"pushing to {push.repository}", ranks, reporter, counted="read_chars"):
            if ranks.is_first:
                with self.output.on_this_machine(MODEL) as folder:
                    address = wait_out(lambda: push_folder(folder, push, _PUSH, message))
                log.info("pushed %s", address)
        return f"It is at {ranks.broadcast(address)}"
