"""Compares an attempt's inputs with those of the checkpoint that it resumes, and records what it accepts."""

import logging
from typing import Any

from rljob_api.errors import UserError
from rljob_api.plan import Plan
from rljob_api.status import Edit
from rljob_api.steering import is_steerable
from rljob_worker.output.folder import OutputFolder
from rljob_worker.output.inputs import Change, Inputs, changes_between, differing, edits_among, listed
from rljob_worker.output.record import read_record
from rljob_worker.runtime.reporting import Reporter

log = logging.getLogger(__name__)

_REFERENCE = "spec.models.reference"


class Lineage:
    """The changes are kept in checkpoints, so those of steps that are run again are forgotten with their steps."""

    def __init__(self, inputs: Inputs, plan: Plan, output: OutputFolder, reporter: Reporter) -> None:
        self._inputs, self._output, self._reporter = inputs, output, reporter
        self._adapted = {replica.field for replica in plan.replicas if replica.model.lora}
        self._changes: list[Change] = []

    @property
    def edits(self) -> list[Edit]:
        return edits_among(self._changes)

    def state(self) -> dict[str, Any]:
        return {"inputs": self._inputs.model_dump(), "changes": [change.model_dump() for change in self._changes]}

    def begin(self, step: int, state: dict[str, Any] | None) -> list[str]:
        """`state` is that of the checkpoint of `step`, if it has one. Gives the settings that were edited since."""
        before, now = self._output.record.steered_before if step else {}, self._inputs.steered
        if state:
            earlier = Inputs.model_validate(state["inputs"])
            before = earlier.steered or before
            self._refuse_other_weights(earlier, step)
            # A KL coefficient that leaves 0, or goes to it, brings the actor's starting model as the reference.
            new = changes_between(earlier, self._inputs, step + 1)
            new = [each for each in new if not (each.input.startswith(_REFERENCE) and None in (each.was, each.now))]
            self._changes = [*map(Change.model_validate, state["changes"]), *new]
        elif step:
            self._reporter.warn(
                f"The checkpoint of step {step} is from a release that did not record its models and code, so they "
                "cannot be checked. If a model has been replaced since, start over in an empty output folder."
            )
        edited = differing(before, now) if before else []
        self._changes += [Change(step=step + 1, input=key, was=before.get(key), now=now.get(key)) for key in edited]
        for edit in self.edits:
            log.info("from step %d, %s", edit.step, edit)
        self._reporter.edits(self.edits)
        unasked = [change for change in self._changes if not is_steerable(change.input)]
        for first in dict.fromkeys(change.step for change in unasked):
            names = [change.input for change in unasked if change.step == first]
            self._reporter.warn(f"From step {first} on, these differ from before: {listed(names)}. See job.json.")
        self._output.update_record(made_from=self._inputs, changes=self._changes)
        if self._output.history is not self._output.store and (other := read_record(self._output.history)):
            self._output.update_record(resumed_from=other.uid)
        return edited

    def _refuse_other_weights(self, earlier: Inputs, step: int) -> None:
        """A job that names another's checkpoint may choose other models, but not another base for its adapters."""
        history, now = self._output.history, self._inputs.weights
        is_own = history is self._output.store
        for field in differing(earlier.weights, now):
            if field in earlier.weights and field in now and (is_own or field in self._adapted):
                raise UserError(
                    f"{field}: its weights have changed since the checkpoint of step {step} in {history.location} was "
                    f"trained with them. Put the earlier model back. {self._output.how_to_start_over}",
                    "ModelChanged",
                )
