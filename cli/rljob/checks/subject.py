"""The job that is being checked."""

import tempfile
from collections.abc import Iterator
from contextlib import chdir, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rljob.image_checks import has_blind_actor
from rljob_api.errors import ManifestError
from rljob_api.manifest import Manifest
from rljob_api.protocol import Assignment
from rljob_api.spec import RLJob, RLJobSpec
from rljob_worker.data.sources import Source, sources_of

if TYPE_CHECKING:
    from rljob_worker.data.loading import Data
    from rljob_worker.replicas.sources import ModelSources


@dataclass(frozen=True)
class Subject:
    manifest: Manifest
    job: RLJob
    held_out: bool
    output: str | None
    started_in: Path  # what `output` is relative to

    @property
    def spec(self) -> RLJobSpec:
        return self.job.spec

    @property
    def blind(self) -> bool:
        with chdir(self.started_in):
            return has_blind_actor(self.manifest, self.job)

    def data_sources(self) -> list[Source]:
        data = self.spec.data
        if self.held_out and not data.eval:
            raise ManifestError("spec.data.eval: has no sources. Add one, or leave out --eval.")
        return sources_of(data, "eval" if self.held_out or not data.train else "train")

    def tokenized(self) -> tuple["Data", Any]:
        """The rows as a trainer has them, and its tokenizer. This imports torch."""
        from rljob_worker.data.loading import load_data
        from rljob_worker.modeling.loading import context_length, load_config, load_tokenizer

        actor = self.spec.models.actor
        with self.model_sources() as sources:
            folder = sources.fetch(actor, "spec.models.actor", weights=False)
            tokenizer = load_tokenizer(folder, actor.trust_remote_code)
            context = context_length(load_config(folder, actor.trust_remote_code))
            return load_data(self.spec, tokenizer, context), tokenizer

    def assignment(self, scratch: str) -> Assignment:
        from rljob.local.order import place_jobs

        with chdir(self.started_in):
            placed = next(placed for placed in place_jobs(self.manifest, self.output) if placed.job is self.job)
        return Assignment(
            role="trainer",
            job_name=self.job.name,
            job_uid="check",
            spec_file=f"{scratch}/spec.json",
            output=f"{scratch}/output",
            job_outputs=placed.job_outputs,
            scratch=scratch,
            outcome_file=f"{scratch}/outcome.json",
        )

    @contextmanager
    def model_sources(self) -> Iterator["ModelSources"]:
        """Finds models as a trainer does, with a scratch folder for its output. This imports torch."""
        from rljob_worker.output.folder import OutputFolder
        from rljob_worker.replicas.sources import ModelSources
        from rljob_worker.runtime.ranks import Ranks
        from rljob_worker.runtime.reporting import Reporter

        with tempfile.TemporaryDirectory(prefix="rljob-") as scratch:
            assignment = self.assignment(scratch)
            with closing(OutputFolder(assignment, self.spec, Ranks())) as output:
                yield ModelSources(assignment, self.spec, output, Ranks(), Reporter())
