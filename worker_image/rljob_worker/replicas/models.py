"""The plan's replicas as engines. Algorithms name a call, and this finds its replica and has it ready."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from rljob_api.allocation import Call
from rljob_api.dimensions import Dimensions
from rljob_api.errors import UserError
from rljob_api.images import check_sight, sees_images
from rljob_api.memory import keeps_whole, micro_batch_tokens, token_budget
from rljob_api.plan import Plan, Replica
from rljob_api.spec import RLJobSpec
from rljob_worker.core.batch import Batch
from rljob_worker.core.dealing import Arrays, deal
from rljob_worker.engines.base import Engine, EngineConfig, Loss, TrainResult
from rljob_worker.engines.create import create_engine
from rljob_worker.modeling.fitness import fitness_of
from rljob_worker.modeling.leaves import send_warnings_to
from rljob_worker.modeling.loading import load_config
from rljob_worker.modeling.outputs import LOGPROBS_ONLY, Head, Outputs, Wants
from rljob_worker.replicas.sources import ModelSources
from rljob_worker.replicas.teacher import ServedTeacher
from rljob_worker.runtime.devices import gpu_bytes
from rljob_worker.runtime.ranks import Ranks
from rljob_worker.runtime.reporting import Reporter

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedModel:
    replica: Replica
    engine: Engine
    folder: Path


class Models:
    def __init__(
        self,
        loaded: dict[str, LoadedModel],
        ranks: Ranks,
        reporter: Reporter,
        served_teacher: ServedTeacher | None = None,
    ) -> None:
        self._loaded, self._ranks, self._reporter, self._served_teacher = loaded, ranks, reporter, served_teacher
        self._by_call = {call: model for model in loaded.values() for call in model.replica.calls}
        self._current_copies: set[str] = set()
        self.trained = {name: model.engine for name, model in loaded.items() if model.replica.trained}
        self.rewards = {
            name.removeprefix("reward/"): model for name, model in loaded.items() if model.replica.role == "reward"
        }

    @classmethod
    def load(
        cls,
        spec: RLJobSpec,
        plan: Plan,
        sources: ModelSources,
        ranks: Ranks,
        reporter: Reporter,
        has_images: bool = False,
    ) -> Self:
        # Every name is looked up before any weights are, so that a misspelt one fails without a long download.
        sizes = {replica.name: found for replica in plan.replicas if (found := _sizes_of(replica, sources))}
        for replica in filter(sees_images, plan.replicas if has_images else ()):
            check_sight(replica.field, config_of(replica, sources), "a row")
        # Every rank must split a batch alike, so the smallest GPU counts.
        memory = min(ranks.all_gather(gpu_bytes(ranks.device) or 0)) or None
        known = len(sizes) == len(plan.replicas)
        tokens = micro_batch_tokens(spec, plan, sizes, memory) if known else token_budget(spec, memory is not None)
        log.info("A micro-batch has up to %d tokens.", tokens)
        send_warnings_to(reporter.warn)
        loaded: dict[str, LoadedModel] = {}
        for replica in plan.replicas:
            folder = sources.fetch(replica.model, replica.field, weights=not replica.model.random_weights)
            reporter.progress(f"loading the {replica.name} model")
            head, temperature = _head(spec, replica), spec.sampling.temperature or 1.0
            whole = known and keeps_whole(replica, sizes[replica.name], memory)
            config = EngineConfig(replica, folder, head, tokens, spec.seed, temperature, whole, reporter.progress)
            config = replace(config, sees_images=has_images and sees_images(replica), warn=reporter.warn)
            engine = loaded[replica.adapters_off].engine if replica.adapters_off else create_engine(config, ranks)
            if replica.trained:
                _check_fitness(spec, replica, engine.model_config, reporter)
            if replica.offloaded:
                engine.offload()
            loaded[replica.name] = LoadedModel(replica, engine, folder)
        teacher = spec.models.teacher
        return cls(
            loaded, ranks, reporter, ServedTeacher(teacher, ranks, reporter) if teacher and teacher.url else None
        )

    def has(self, call: Call) -> bool:
        return call in self._by_call

    def engine(self, call: Call) -> Engine:
        return self._model(call).engine

    def forward(self, call: Call, batch: Batch, wants: Wants = LOGPROBS_ONLY) -> Outputs:
        if call == "teacher_inf" and self._served_teacher:
            return Outputs(logprobs=self._served_teacher.logprobs(batch))
        model = self._model(call)
        with self._ready(model) as engine:
            # A reference that is the actor without its adapters chooses its own experts, as any other would.
            return engine.forward(replace(batch, experts=None) if model.replica.adapters_off else batch, wants)

    def evaluate(self, call: Call, batch: Batch, loss: Loss, wants: Wants) -> tuple[Outputs, float]:
        with self._ready(self._model(call)) as engine:
            return engine.evaluate(batch, loss, wants)

    def folder_of(self, reward: str) -> Path:
        return self.rewards[reward].folder

    def score(self, reward: str, groups: Sequence[Sequence[Arrays]]) -> Tensor:
        """A reward model's outputs for the first rank's sequences, as [sequences, labels]."""
        with self._ready(self.rewards[reward]) as engine:
            return engine.forward(deal(groups, engine.place, self._ranks)).scores

    def train(
        self, call: Call, batch: Batch, loss: Loss, learning_rate: float, wants: Wants = LOGPROBS_ONLY
    ) -> TrainResult:
        model = self._model(call)
        self._reporter.progress(f"training the {model.replica.role}")
        self._current_copies.clear()
        return model.engine.train_batch(batch, loss, learning_rate, wants)

    @property
    def actor(self) -> Engine:
        return self._loaded["actor"].engine

    def _model(self, call: Call) -> LoadedModel:
        if call not in self._by_call:
            raise UserError(f"spec.algorithm.calls: the algorithm makes the call {call}. Add it to this list.")
        return self._by_call[call]

    @contextmanager
    def _ready(self, model: LoadedModel) -> Iterator[Engine]:
        replica, engine = model.replica, model.engine
        self._reporter.progress(f"running the {replica.role} model")
        if replica.refreshed_from and replica.name not in self._current_copies:
            engine.load_weights(self.trained[replica.refreshed_from].weights())
            self._current_copies.add(replica.name)
        with engine.adapters_off() if replica.adapters_off else nullcontext():
            yield engine
        if replica.offloaded:
            engine.offload()


def _check_fitness(spec: RLJobSpec, replica: Replica, config: Any, reporter: Reporter) -> None:
    fitness, kind = fitness_of(config), config.model_type
    if fitness.problem:
        slower = f"a {kind} model cannot be packed, so it runs padded and more slowly"
        reporter.warn(f"{replica.field}: {slower}. The cause: {fitness.problem}")
    needs_router = {
        "spec.algorithm.routingReplay": spec.algorithm.routing_replay and replica.role == "actor",
        f"{replica.field}.balancingCoefficient": replica.model.balancing_coefficient,
    }
    for field in needs_router:
        if needs_router[field] and not fitness.routes:
            raise UserError(f"{field}: this {kind} model has no experts whose choice RLJob can reach. Remove it.")


def config_of(replica: Replica, sources: ModelSources) -> dict[str, Any]:
    folder = sources.fetch(replica.model, replica.field, weights=False)
    return dict(load_config(folder, replica.model.trust_remote_code).to_dict())


def _sizes_of(replica: Replica, sources: ModelSources) -> Dimensions | None:
    return Dimensions.read(config_of(replica, sources))


def _head(spec: RLJobSpec, replica: Replica) -> Head:
    if replica.role == "reward" or spec.algorithm.name == "rewardModel":
        return "score"
    return "value" if replica.role == "critic" else "language"
