"""Rollouts on generation servers. Rank 0 deals with them; the other ranks wait with it and get its results."""

from collections.abc import Callable, Sequence
from typing import Any

from rljob_worker.core.records import Example, Group
from rljob_worker.generation.base import Sampling
from rljob_worker.modeling.loading import compute_dtype, load_tokenizer
from rljob_worker.rollouts.admission import Admission
from rljob_worker.rollouts.base import RolloutsConfig
from rljob_worker.rollouts.episode_child import Setup, Status
from rljob_worker.rollouts.episode_process import EpisodeProcess
from rljob_worker.rollouts.fleet.members import Release
from rljob_worker.runtime.reporting import Preempted
from rljob_worker.weights.publishing import spool, take_part
from rljob_worker.weights.staging import Staging, Version
from rljob_worker.weights.transfer import StoredVersions

_BEAT_SECONDS = 0.25


class DecoupledRollouts:
    def __init__(self, config: RolloutsConfig) -> None:
        self._config = config
        self._first = _FirstRank(config) if config.ranks.is_first else None

    def publish(self, step: int) -> None:
        if self._first:
            self._first.publish(step)
        else:
            take_part(self._config.weights())

    def take(self, step: int) -> list[Group]:
        return self._wait(lambda first: first.admission.next_batch())

    def sample(self, examples: Sequence[Example], samples_per_prompt: int, sampling: Sampling) -> list[Group]:
        start = self._first.episodes.start if self._first else None
        tickets = [start(example, samples_per_prompt, sampling) for example in examples] if start else []

        def collect(first: _FirstRank) -> list[Group] | None:
            finished = first.episodes.finished
            if any(ticket not in finished for ticket in tickets):
                return None
            return [Group(example, finished.pop(ticket)) for example, ticket in zip(examples, tickets, strict=True)]

        return self._wait(collect)

    def metrics(self) -> dict[str, float]:
        return self._config.ranks.broadcast(self._first.metrics() if self._first else {})

    def state(self) -> dict[str, Any]:
        taken = self._first.admission.batches_taken if self._first else 0
        return {"batches_taken": self._config.ranks.broadcast(taken)}

    def load_state(self, state: dict[str, Any]) -> None:
        if self._first:
            self._first.admission.batches_taken = state["batches_taken"]

    def close(self) -> None:
        if self._first:
            self._first.close()

    def _wait(self, collect: Callable[["_FirstRank"], list[Group] | None]) -> list[Group]:
        """The ranks meet at every beat, so that they notice a stop request together."""
        ranks, reporter, first = self._config.ranks, self._config.reporter, self._first
        heard, groups = False, None
        while True:
            if first and (groups := collect(first)) is None:
                heard = first.episodes.listen(_BEAT_SECONDS)
                groups = collect(first)
                reporter.waiting_for_servers(groups is None and not first.episodes.status.servers)
            beats = ranks.all_gather((groups is not None, heard, reporter.stop_requested))
            done, alive, stop = map(any, zip(*beats, strict=True))
            if done:
                return ranks.broadcast(groups or [])
            if stop:
                raise Preempted
            # Every request has a deadline of its own, so only a silent rollout process counts as a stall.
            if alive:
                reporter.progress("waiting for rollouts")


class _FirstRank:
    def __init__(self, config: RolloutsConfig) -> None:
        self._config = config
        spec, assignment = config.spec, config.assignment
        self._staging = Staging(assignment.scratch)
        self._stored = StoredVersions(assignment.output) if spec.generation.weight_sync == "storage" else None
        self._published: Version | None = None
        self._counted = Status()
        tokenizer = load_tokenizer(config.folder, spec.models.actor.trust_remote_code)
        # The inner tokenizer decodes alike, and spares the child from importing transformers and torch.
        tokenizer = getattr(tokenizer, "backend_tokenizer", tokenizer)
        setup = Setup(assignment, spec, config.folder, tokenizer, config.schedule.total_steps)
        self.episodes = EpisodeProcess(setup, config.reporter)
        self.admission = Admission(
            config.schedule,
            spec.algorithm.max_staleness,
            lambda example: self.episodes.start(example, spec.algorithm.samples_per_prompt, config.sampling),
            self.episodes.finished,
        )

    def publish(self, step: int) -> None:
        config, version = self._config, Version(self._config.assignment.attempt, step)
        dtype = compute_dtype(config.spec.models.actor.dtype, config.ranks.device)
        # The last version stays for the transfers that are under way.
        folder = self._staging.begin(version, keep=[self._published])
        manifest = spool(config.weights(), config.folder, folder, dtype)
        if self._stored:
            self._stored.delete_before(self._published or version)
            self._stored.put(version, folder)
        self._published = version
        self.episodes.publish(Release(version, manifest))
        self.admission.advance(step)

    def metrics(self) -> dict[str, float]:
        self.episodes.listen(0)
        before, now = self._counted, self.episodes.status
        dropped, self.admission.dropped_rows, self._counted = self.admission.dropped_rows, 0, now
        return {
            "fleet/servers": now.servers,
            "fleet/resent_requests": now.resent_requests - before.resent_requests,
            "fleet/trainer_weight_bytes": now.weight_bytes_sent - before.weight_bytes_sent,
            "fleet/dropped_rows": dropped,
        }

    def close(self) -> None:
        self.episodes.close()
        self._staging.keep_only([])
        if self._stored:
            self._stored.delete_before(Version(self._config.assignment.attempt + 1, 0))
