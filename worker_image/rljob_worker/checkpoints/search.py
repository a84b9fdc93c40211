"""Finds the checkpoint to resume from. The ranks share the reading, and all come to the same answer."""

from dataclasses import dataclass, field

from rljob_api.errors import UserError
from rljob_api.spec.checkpoint import ResumeFrom
from rljob_worker.checkpoints.catalog import Checkpoint, Damaged, list_checkpoints
from rljob_worker.output.record import CHECKPOINTS
from rljob_worker.output.store import Store
from rljob_worker.runtime.ranks import Ranks
from rljob_worker.runtime.reporting import Reporter


@dataclass
class Search:
    store: Store
    ranks: Ranks
    reporter: Reporter
    passed_over: dict[Checkpoint, str] = field(default_factory=dict)

    def own(self, ever_committed: bool) -> Checkpoint | None:
        """None means a first start. So does a first checkpoint that was cut short, since nothing was lost with it."""
        listed = self._list()
        if found := self._newest_whole(listed):
            return found
        committed = self.ranks.is_first and any(checkpoint.is_committed(self.store) for checkpoint in listed)
        was_whole_once = self.ranks.broadcast(ever_committed or committed)
        if listed and was_whole_once:
            raise UserError(
                f"No checkpoint in {self.store.location} is whole: {self._damage()}. Restore one from a backup, or "
                f"remove {CHECKPOINTS}/ to train from the start.",
                "CheckpointsDamaged",
            )
        return None

    def own_since(self, step: int) -> Checkpoint | None:
        return self._newest_whole([entry for entry in self._list() if entry.step >= step])

    def own_of(self, step: int) -> Checkpoint | None:
        return self._newest_whole([entry for entry in self._list() if entry.step == step])

    def chosen(self, choice: ResumeFrom) -> Checkpoint:
        listed = self._list()
        if found := self._newest_whole([entry for entry in listed if choice.step in (None, entry.step)]):
            return found
        if self.passed_over:
            message = f"spec.resumeFrom: no checkpoint is whole: {self._damage()}. Choose another step or folder."
            raise UserError(message, "CheckpointsDamaged")
        if listed:
            steps = ", ".join(map(str, sorted({entry.step for entry in listed})))
            message = (
                f"spec.resumeFrom.step: {choice.path} has no checkpoint of step {choice.step}. Use one of: {steps}."
            )
        else:
            message = f"spec.resumeFrom.path: {choice.path} has no {CHECKPOINTS}/. Name a job's output folder."
        raise UserError(message, "CheckpointNotFound")

    def _list(self) -> list[Checkpoint]:
        return self.ranks.broadcast(list_checkpoints(self.store) if self.ranks.is_first else [])

    def _newest_whole(self, candidates: list[Checkpoint]) -> Checkpoint | None:
        for checkpoint in candidates:
            self.reporter.progress(f"checking the checkpoint of step {checkpoint.step}")
            damage = next(filter(None, self.ranks.all_gather(self._check_share(checkpoint))), None)
            if damage is None:
                return checkpoint
            self.passed_over[checkpoint] = damage
            self.reporter.warn(f"Passed over the checkpoint of step {checkpoint.step}: {damage}.")
        return None

    def _check_share(self, checkpoint: Checkpoint) -> str | None:
        try:
            files = sorted(checkpoint.read_commit(self.store).files.items())
            for name, digest in files[self.ranks.rank :: self.ranks.size]:
                checkpoint.check_file(self.store, name, digest, self.reporter.progress)
        except Damaged as damage:
            return str(damage)
        return None

    def _damage(self) -> str:
        return "; ".join(f"at step {checkpoint.step}, {damage}" for checkpoint, damage in self.passed_over.items())
